# A multilayer perceptron for feature vectors.
layers:
  - {type: fc, size: 256, act: relu}
  - {type: dropout, rate: 0.4}
  - {type: fc, size: 128, act: relu}
head: {type: fc, size: $outputs}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: $batch_size, schedule: one_cycle}
budget: {steps: 3000, epochs: [5, 60]}
