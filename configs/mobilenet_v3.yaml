# A short MobileNetV3-Small (Howard et al., 2019) for Fashion-MNIST.
blocks:
  conv_bn:
    defaults: {size: 1, stride: 1, groups: 1, act: null}
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: $size, padding: $size // 2, stride: $stride, groups: $groups, bias: false}
      - {name: norm, type: batch_norm, act: $act}
  squeeze_excite:
    layers:
      - {name: pool, type: global_pool, pool_type: avg}
      - {name: reduce, type: fc, size: $channels // 4, act: relu}
      - {name: gate, type: fc, size: $channels, act: hard_sigmoid}
      - {name: scale, type: multiply, inputs: [input, gate]}
  bottleneck:
    defaults: {size: 3, stride: 1, excite: true, act: hard_swish}
    layers:
      - {name: expand, block: conv_bn, filters: $hidden, act: $act}
      - {name: depthwise, block: conv_bn, filters: $hidden, groups: $hidden, size: $size, stride: $stride, act: $act}
      - {name: excite, block: squeeze_excite, channels: $hidden, when: $excite}
      - {name: project, block: conv_bn, filters: $filters}
      - {name: sum, type: addto, inputs: [project, input], when: $stride == 1}
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: stem, block: conv_bn, filters: 16, size: 3, stride: 2, act: hard_swish}
  - {name: stage1, block: bottleneck, filters: 24, hidden: 72, excite: false, act: relu, repeat: 2, first: {stride: 2, hidden: 48}}
  - {name: stage2, block: bottleneck, filters: 40, hidden: 120, size: 5, repeat: 3, first: {stride: 2, hidden: 96}}
  - {name: features, block: conv_bn, filters: 240, act: hard_swish}
  - {type: global_pool, pool_type: avg}
  - {name: hidden, type: fc, size: 256, act: hard_swish}
  - {type: dropout, rate: 0.2}
  - {name: scores, type: fc, size: 10}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 5e-3}
train: {batch_size: 128, epochs: 2, schedule: one_cycle, best: accuracy}
data: {type: fashion_mnist, validation: 0.05}
