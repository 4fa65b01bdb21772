# After Network in Network (Lin et al., 2014), for CIFAR-10.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 32}}
  - {type: conv, num_filters: 192, filter_size: 5, padding: 2, act: relu}
  - {type: conv, num_filters: 160, filter_size: 1, act: relu}
  - {type: conv, num_filters: 96, filter_size: 1, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2, padding: 1}
  - {type: dropout, rate: 0.5}
  - {type: conv, num_filters: 192, filter_size: 5, padding: 2, act: relu}
  - {type: conv, num_filters: 192, filter_size: 1, act: relu}
  - {type: conv, num_filters: 192, filter_size: 1, act: relu}
  - {type: pool, pool_type: avg, size: 3, stride: 2, padding: 1}
  - {type: dropout, rate: 0.5}
  - {type: conv, num_filters: 192, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 192, filter_size: 1, act: relu}
  - {type: conv, num_filters: 10, filter_size: 1}
  - {type: global_pool, pool_type: avg}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.0001}
train: {batch_size: 16}
