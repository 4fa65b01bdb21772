# After MobileNetV2 (Sandler et al., 2018), at width 0.5 on 96x96 images, with fewer blocks in each stage.
blocks:
  inverted:
    defaults: {stride: 1}
    layers:
      - {name: expand, type: conv, num_filters: $wide, filter_size: 1, bias: false}
      - {name: norm1, type: batch_norm, act: relu6}
      - {name: each, type: conv, num_filters: $wide, groups: $wide, filter_size: 3, stride: $stride, padding: 1, bias: false}
      - {name: norm2, type: batch_norm, act: relu6}
      - {name: project, type: conv, num_filters: $filters, filter_size: 1, bias: false}
      - {name: norm3, type: batch_norm}
  residual:
    layers:
      - {name: main, block: inverted, wide: $wide, filters: $filters}
      - {name: sum, type: addto, inputs: [main, input]}
layers:
  - {type: data, image_conf: {channels: 3, img_size: 96}}
  - {type: conv, num_filters: 16, filter_size: 3, stride: 2, padding: 1, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 16, groups: 16, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: conv, num_filters: 8, filter_size: 1, bias: false}
  - {type: batch_norm}
  - {name: down1, block: inverted, wide: 48, filters: 16, stride: 2}
  - {name: stage1, block: residual, wide: 96, filters: 16}
  - {name: down2, block: inverted, wide: 96, filters: 16, stride: 2}
  - {name: stage2, block: residual, wide: 96, filters: 16}
  - {name: down3, block: inverted, wide: 96, filters: 32, stride: 2}
  - {name: stage3, block: residual, wide: 192, filters: 32}
  - {name: widen4, block: inverted, wide: 192, filters: 48}
  - {name: stage4, block: residual, wide: 288, filters: 48}
  - {name: down5, block: inverted, wide: 288, filters: 80, stride: 2}
  - {name: stage5, block: residual, wide: 480, filters: 80}
  - {name: widen6, block: inverted, wide: 480, filters: 160}
  - {type: conv, num_filters: 1280, filter_size: 1, bias: false}
  - {type: batch_norm, act: relu6}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 100}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.00004}
train: {batch_size: 16}
