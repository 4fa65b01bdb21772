layers:
  - {name: text, type: data, token_conf: {vocabulary: 9, length: 8}}
  - {name: embedding_1, type: embedding, size: 4}
  - {name: gru_1, type: gru, size: 4}
  - {name: output, type: fc, size: 2, flatten: false}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.05}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: null, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: arrays, path: /data/tokens/data.npz}
