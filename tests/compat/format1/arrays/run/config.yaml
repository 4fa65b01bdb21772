layers:
  - {name: signal, type: data, signal_conf: {channels: 2, length: 6}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: 1, act: relu}
  - {name: fc_1, type: fc, size: 2}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.03}
train: {batch_size: 16, epochs: 5, seed: 0, schedule: null, metrics: [], best: loss, patience: null, threads: 1, device: cpu, tensorboard: false}
data: {type: arrays, path: /data/arrays/data.npz, test: 0.2}
