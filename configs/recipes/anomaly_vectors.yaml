# Anomalies in rows, signals, small images or sentence embeddings: the distance from the nearest normal samples.
layers:
  - {name: filters, type: random_filters, num_filters: 128, when: $is_signal}
  - {name: pixels, type: reshape, shape: [$width], when: $is_image}
head: {type: nearest_neighbors, size: $size, neighbors: $neighbors}
train: {batch_size: 16, epochs: 1, refit: false}
