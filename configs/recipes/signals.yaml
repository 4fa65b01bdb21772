# Up to a few thousand signals: fixed random filters (ROCKET) and a linear head.
layers:
  - {name: filters, type: random_filters, num_filters: 2048}
head: {type: fc, size: $outputs, lr_scale: 10}
# With label smoothing, the head fits all samples, as ridge regression does, and not only the hardest ones.
losses: {cross_entropy: {label_smoothing: 0.25}}
optimizer: {type: adam, lr: 3e-3}
train: {batch_size: $batch_size, schedule: one_cycle, folds: $folds}
budget: {steps: 800, epochs: [15, 100]}
