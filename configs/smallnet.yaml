# PaddlePaddle's SmallNet benchmark for CIFAR-10: 149,674 parameters.
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 32}}
  - {name: conv1, type: conv, num_filters: 32, filter_size: 5, padding: 2, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2, padding: 1, ceil_mode: true}
  - {name: conv2, type: conv, num_filters: 32, filter_size: 5, padding: 2, act: relu}
  - {type: pool, pool_type: avg, size: 3, stride: 2, padding: 1, ceil_mode: true}
  - {name: conv3, type: conv, num_filters: 64, filter_size: 3, padding: 1, act: relu}
  - {type: pool, pool_type: avg, size: 3, stride: 2, padding: 1, ceil_mode: true}
  - {name: hidden, type: fc, size: 64, act: relu}
  - {name: scores, type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5e-4}
train: {batch_size: 128, epochs: 30, schedule: cosine}
data: {type: cifar10}
