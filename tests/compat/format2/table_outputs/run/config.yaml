layers:
  - {name: row, type: data, size: 111}
  - {name: fc_1, type: fc, size: 4, act: silu, sparsity: 0.06}
  - {name: dropout_1, type: dropout, rate: 0.1}
  - {name: fc_2, type: fc, size: 4, act: silu}
  - {name: dropout_2, type: dropout, rate: 0.1}
  - {name: row_features, type: fc, size: 4, act: silu}
  - {name: predicts_grade, type: fc, size: 2}
  - {name: predicts_price, type: fc, size: 1, inputs: [row_features]}
loss: {type: cross_entropy}
outputs: {predicts_grade: {loss: {type: cross_entropy}, weight: 1.0, task: {type: classification}}, predicts_price: {loss: {type: mse}, weight: 1.0, task: {type: regression}}}
optimizer: {type: adamw, lr: 0.01, weight_decay: 0.1, average: 0.2}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: table, path: /data/table_outputs/data.csv, target: {predicts_grade: [grade], predicts_price: [price]}, group: site, test: 0.2}
