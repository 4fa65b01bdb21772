layers:
  - {name: text, type: data, token_conf: {vocabulary: 24, length: 64}}
  - {name: embedding_1, type: embedding, size: 4, deviation: 1}
  - {name: lstm_1, type: lstm, size: 4}
  - {name: output, type: fc, size: 24, flatten: false}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.01, clip_norm: 1}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: text, path: /data/characters/data.txt, validation: 0.1, task: next_token}
