# Many very small images per batch.
layers:
  - {type: data, image_conf: {channels: 2, img_size: 13, img_size_y: 11}}
  - {type: conv, num_filters: 12, filter_size: 3, padding: 1, act: leaky_relu}
  - {type: conv, num_filters: 30, filter_size: 3, act: leaky_relu}
  - {type: pool, pool_type: avg, size: 2}
  - {type: conv, num_filters: 60, filter_size: 2, act: relu}
  - {type: fc, size: 4}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9}
train: {batch_size: 384}
