layers:
  - {name: row, type: data, size: 111}
  - {name: fc_1, type: fc, size: 4, act: silu, sparsity: 0.13}
  - {name: dropout_1, type: dropout, rate: 0.25}
  - {name: fc_2, type: fc, size: 4, act: silu}
  - {name: dropout_2, type: dropout, rate: 0.25}
  - {name: fc_3, type: fc, size: 4, act: silu}
  - {name: output, type: fc, size: 3}
loss: {type: binary_cross_entropy}
optimizer: {type: adamw, lr: 0.02, weight_decay: 0.1, average: 0.2}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: table, path: /data/table_multilabel/data.csv, target: tags, task: {type: multilabel, separator: ;}}
