layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 8}}
  - {name: conv, type: conv, num_filters: 4, filter_size: 3, stride: 2}
  - {name: norm, type: batch_norm, act: relu}
  - {name: scores, type: fc, size: 10}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.02}
train: {batch_size: 100, epochs: 3, seed: 0, schedule: null, metrics: [], best: loss, patience: null, threads: null, device: cpu, tensorboard: false}
data: {type: digits}
monitor: {layers: [conv], every: 20}
