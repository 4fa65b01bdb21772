layers:
  - {name: row, type: data, size: 5}
  - {name: fc_1, type: fc, size: 4, act: relu}
  - {name: dropout_1, type: dropout, rate: 0.4}
  - {name: fc_2, type: fc, size: 4, act: relu}
  - {name: output, type: fc, size: 2}
loss: {type: mse}
optimizer: {type: adamw, lr: 0.003}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: arrays, path: /data/rows/data.npz, validation: 0.15}
