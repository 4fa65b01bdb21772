layers:
  - {name: series, type: data, signal_conf: {channels: 4, length: 32}}
  - {name: filters, type: random_filters, num_filters: 96}
  - {name: output, type: fc, size: 2, lr_scale: 10}
loss: {type: cross_entropy, label_smoothing: 0.25}
optimizer: {type: adam, lr: 0.003}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: series, path: /data/series/data, lengths: both, channel_names: [ax, ay]}
