# Anomalies in images without a pretrained model. A random projection of patches preserves their distances.
layers:
  - {name: patches, type: conv, num_filters: 128, filter_size: $side, stride: $stride, bias: false, frozen: true}
head: {type: nearest_neighbors, size: $size}
train: {batch_size: 16, epochs: 1, refit: false}
