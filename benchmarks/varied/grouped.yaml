# ResNeXt-style bottlenecks: grouped 3x3 convolutions between 1x1 ones.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 28}}
  - {type: conv, num_filters: 64, filter_size: 3, padding: 1, bias: false}
  - {name: stem, type: batch_norm, act: relu}
  - {type: conv, num_filters: 32, filter_size: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: conv, num_filters: 32, filter_size: 3, padding: 1, groups: 4, bias: false}
  - {type: batch_norm, act: relu}
  - {type: conv, num_filters: 64, filter_size: 1, bias: false}
  - {name: main, type: batch_norm}
  - {type: addto, inputs: [main, stem], act: relu}
  - {type: conv, num_filters: 128, filter_size: 3, stride: 2, padding: 1, groups: 2, bias: false}
  - {type: batch_norm, act: relu}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.0001}
train: {batch_size: 32}
