# Four large images per batch, through a ResNet's 7x7 stem and one block.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 200, img_size_y: 150}}
  - {type: conv, num_filters: 40, filter_size: 7, stride: 2, padding: 3, bias: false}
  - {type: batch_norm, act: relu}
  - {name: stem, type: pool, pool_type: max, size: 3, stride: 2, padding: 1}
  - {type: conv, num_filters: 40, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: conv, num_filters: 40, filter_size: 3, padding: 1, bias: false}
  - {name: main, type: batch_norm}
  - {type: addto, inputs: [main, stem], act: relu}
  - {type: conv, num_filters: 80, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 5}
loss: cross_entropy
optimizer: {type: adamw, lr: 0.001}
train: {batch_size: 4}
