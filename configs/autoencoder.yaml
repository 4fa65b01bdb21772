# A convolutional autoencoder for the bundled digits, with a 12-dimensional code.
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 8}}
  - {type: conv, num_filters: 16, filter_size: 3, padding: 1, act: relu}
  - {type: conv, num_filters: 32, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {name: code, type: fc, size: 12}
  - {type: fc, size: 512, act: relu}
  # `image_conf` reshapes the 512 features to an image.
  - {type: bilinear_interp, image_conf: {channels: 32, img_size: 4}, out_size: 8}
  - {type: conv, num_filters: 16, filter_size: 3, padding: 1, act: relu}
  - {name: drawing, type: conv, num_filters: 1, filter_size: 3, padding: 1}
loss: mse
optimizer: {type: adam, lr: 5e-3}
train: {batch_size: 32, epochs: 20, schedule: one_cycle}
data: {type: digits, reconstruct: true}
