# The bundled 8x8 handwritten digits, upsampled to 16x16.
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 8}}
  - {type: bilinear_interp, out_size_x: 16, out_size_y: 16}
  - {name: conv1, type: conv, num_filters: 16, filter_size: 3, padding: 1, act: relu}
  - {type: lrn, size: 5}
  - {type: pool, pool_type: max, size: 2}
  - {name: conv2, type: conv, num_filters: 32, filter_size: 3, padding: 1, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {name: features, type: histogram}
  - {name: scores, type: fc, size: 10}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adam, lr: 1e-2}
train: {batch_size: 32, epochs: 20, seed: 0, schedule: one_cycle}
data: {type: digits, validation: 0.1, test: 0.2}
monitor: {layers: [conv1], every: 100}
