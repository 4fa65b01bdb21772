layers:
  - {name: row, type: data, size: 15}
  - {name: fc_1, type: fc, size: 6, act: relu}
  - {name: fc_2, type: fc, size: 1}
loss: {type: mse}
optimizer: {type: adam, lr: 0.03}
train: {batch_size: 16, epochs: 5, seed: 0, schedule: null, metrics: [], best: loss, patience: null, threads: 1, device: cpu, tensorboard: false}
data: {type: table, path: /data/table/data.csv, target: sales}
