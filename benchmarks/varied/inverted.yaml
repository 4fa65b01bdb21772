# MobileNetV2's inverted residuals, with 3x3 and 5x5 depthwise filters and ReLU6.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 56}}
  - {type: conv, num_filters: 24, filter_size: 3, stride: 2, padding: 1, bias: false}
  - {name: stem, type: batch_norm, act: relu6}
  - {type: conv, num_filters: 72, filter_size: 1, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 72, filter_size: 3, padding: 1, groups: 72, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 24, filter_size: 1, bias: false}
  - {name: main, type: batch_norm}
  - {type: addto, inputs: [main, stem]}
  - {type: conv, num_filters: 120, filter_size: 1, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 120, filter_size: 5, stride: 2, padding: 2, groups: 120, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 40, filter_size: 1}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: adam, lr: 0.001}
train: {batch_size: 24}
