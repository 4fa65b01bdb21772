# After SqueezeNet 1.1 (Iandola et al., 2016), on 96x96 images of 100 classes.
blocks:
  fire:
    layers:
      - {name: squeezed, type: conv, num_filters: $squeeze, filter_size: 1, act: relu}
      - {name: one, type: conv, num_filters: $expand, filter_size: 1, act: relu}
      - {name: three, type: conv, inputs: [squeezed], num_filters: $expand, filter_size: 3, padding: 1, act: relu}
      - {name: both, type: concat, inputs: [one, three]}
layers:
  - {type: data, image_conf: {channels: 3, img_size: 96}}
  - {type: conv, num_filters: 64, filter_size: 3, stride: 2, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: fire1, block: fire, squeeze: 16, expand: 64, repeat: 2}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: fire2, block: fire, squeeze: 32, expand: 128, repeat: 2}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: fire3, block: fire, squeeze: 48, expand: 192, repeat: 2}
  - {name: fire4, block: fire, squeeze: 64, expand: 256, repeat: 2}
  - {type: dropout, rate: 0.5}
  - {type: conv, num_filters: 100, filter_size: 1, act: relu}
  - {type: global_pool, pool_type: avg}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.0002}
train: {batch_size: 32}
