# A linear probe on the frozen features of an imported network, which may have any scale.
layers:
  - {name: probe_norm, type: batch_norm}
  - {name: probe_dropout, type: dropout, rate: 0.2}
head: {type: fc, size: $outputs}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.1}
losses: {cross_entropy: {label_smoothing: 0.1}}
train: {batch_size: 32, schedule: one_cycle, folds: 5, calibrate: true}
budget: {steps: 600, epochs: [10, 60]}
