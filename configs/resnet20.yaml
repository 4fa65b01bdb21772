# ResNet-20 for CIFAR-10 (He et al., 2016), with projection shortcuts.
blocks:
  conv_bn:
    defaults: {size: 3, padding: 1, stride: 1, act: null}
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: $size, padding: $padding, stride: $stride, bias: false}
      - {name: norm, type: batch_norm, act: $act}
  residual:
    defaults: {stride: 1, project: false}
    layers:
      - {name: a, block: conv_bn, filters: $filters, stride: $stride, act: relu}
      - {name: b, block: conv_bn, filters: $filters}
      - {name: skip, block: conv_bn, inputs: [input], filters: $filters, size: 1, padding: 0, stride: $stride, when: $project}
      - {name: sum, type: addto, inputs: [b, skip], act: relu}
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 32}}
  - {name: stem, block: conv_bn, filters: 16, act: relu}
  - {name: stage1, block: residual, filters: 16, repeat: 3}
  - {name: stage2, block: residual, filters: 32, repeat: 3, first: {stride: 2, project: true}}
  - {name: stage3, block: residual, filters: 64, repeat: 3, first: {stride: 2, project: true}}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
train: {batch_size: 128, epochs: 60, schedule: one_cycle}
data: {type: cifar10}
