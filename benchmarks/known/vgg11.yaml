# After VGG-11 (Simonyan and Zisserman, 2015), in its usual form for CIFAR-10, with batch norm.
blocks:
  conv_bn:
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm, type: batch_norm, act: relu}
layers:
  - {type: data, image_conf: {channels: 3, img_size: 32}}
  - {name: stage1, block: conv_bn, filters: 64}
  - {type: pool, pool_type: max, size: 2}
  - {name: stage2, block: conv_bn, filters: 128}
  - {type: pool, pool_type: max, size: 2}
  - {name: stage3, block: conv_bn, filters: 256, repeat: 2}
  - {type: pool, pool_type: max, size: 2}
  - {name: stage4, block: conv_bn, filters: 512, repeat: 2}
  - {type: pool, pool_type: max, size: 2}
  - {name: stage5, block: conv_bn, filters: 512, repeat: 2}
  - {type: pool, pool_type: max, size: 2}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.0005}
train: {batch_size: 16}
