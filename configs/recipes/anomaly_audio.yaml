# Anomalies in audio: each stretch of 160 ms of the spectrogram is compared with the nearest normal one.
layers:
  - {name: smoothed, type: pool, pool_type: avg, size: 4, stride: 4}
  - {name: stretches, type: conv, num_filters: 128, filter_size: 4, bias: false, frozen: true}
head: {type: nearest_neighbors, size: $size}
train: {batch_size: 16, epochs: 1, refit: false}
