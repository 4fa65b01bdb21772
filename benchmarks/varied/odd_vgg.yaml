# Plain 3x3 stacks whose channel counts and image size are not multiples of any vector or tile size.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 37}}
  - {type: conv, num_filters: 27, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 27, filter_size: 3, padding: 1, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {type: conv, num_filters: 45, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 45, filter_size: 3, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {type: fc, size: 100, act: relu}
  - {type: fc, size: 13}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9}
train: {batch_size: 48}
