# A line of text: an image four times as wide as it is high, with non-square pools and filters.
layers:
  - {type: data, image_conf: {channels: 1, img_size: 120, img_size_y: 30}}
  - {type: conv, num_filters: 24, filter_size: [3, 5], padding: [1, 2], bias: false}
  - {type: batch_norm, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {type: conv, num_filters: 48, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: pool, pool_type: max, size: [1, 2]}
  - {type: conv, num_filters: 72, filter_size: [1, 7], padding: [0, 3], act: relu}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 36}
loss: cross_entropy
optimizer: {type: adam, lr: 0.001}
train: {batch_size: 32}
