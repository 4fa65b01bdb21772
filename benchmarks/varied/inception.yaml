# One Inception module: 1x1, 3x3, 5x5 and pooling side by side.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 44}}
  - {name: stem, type: conv, num_filters: 48, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {name: one, type: conv, num_filters: 24, filter_size: 1, act: relu}
  - {type: conv, num_filters: 28, filter_size: 1, inputs: [stem], act: relu}
  - {name: three, type: conv, num_filters: 56, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 8, filter_size: 1, inputs: [stem], act: relu}
  - {name: five, type: conv, num_filters: 12, filter_size: 5, padding: 2, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 1, padding: 1, inputs: [stem]}
  - {name: pooled, type: conv, num_filters: 12, filter_size: 1, act: relu}
  - {type: concat, inputs: [one, three, five, pooled]}
  - {type: pool, pool_type: avg, size: 5, stride: 3}
  - {type: fc, size: 20}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, nesterov: true}
train: {batch_size: 40}
