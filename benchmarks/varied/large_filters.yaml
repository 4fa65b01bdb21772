# A slim AlexNet: an 11x11 filter at stride 4, then 5x5 and 3x3.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 131}}
  - {type: conv, num_filters: 48, filter_size: 11, stride: 4, act: relu}
  - {type: lrn, size: 5}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {type: conv, num_filters: 96, filter_size: 5, padding: 2, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {type: conv, num_filters: 128, filter_size: 3, padding: 1, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {type: fc, size: 256, act: relu}
  - {type: fc, size: 100}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9}
train: {batch_size: 16}
