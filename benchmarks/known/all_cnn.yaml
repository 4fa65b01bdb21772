# After All-CNN-C (Springenberg et al., 2015), for CIFAR-10: strided convolutions in place of pooling.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 32}}
  - {type: conv, num_filters: 96, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 96, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 96, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {type: dropout, rate: 0.5}
  - {type: conv, num_filters: 192, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 192, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 192, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {type: dropout, rate: 0.5}
  - {type: conv, num_filters: 192, filter_size: 3, act: relu}
  - {type: conv, num_filters: 192, filter_size: 1, act: relu}
  - {type: conv, num_filters: 10, filter_size: 1}
  - {type: global_pool, pool_type: avg}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.001}
train: {batch_size: 16}
