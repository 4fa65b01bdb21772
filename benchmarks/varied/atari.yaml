# The deep Q-network of Mnih et al. (2015): 8x8 at stride 4, 4x4 at stride 2.
layers:
  - {type: data, image_conf: {channels: 4, img_size: 84}}
  - {type: conv, num_filters: 32, filter_size: 8, stride: 4, act: relu}
  - {type: conv, num_filters: 64, filter_size: 4, stride: 2, act: relu}
  - {type: conv, num_filters: 64, filter_size: 3, act: relu}
  - {type: fc, size: 512, act: relu}
  - {type: fc, size: 18}
loss: mse
optimizer: {type: adam, lr: 0.0001}
train: {batch_size: 32}
