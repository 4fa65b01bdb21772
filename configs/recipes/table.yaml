# An MLP over piecewise-linear encodings of numbers and one-hot categories. The L1 penalty removes unused features.
# `kernel_ridge` stores up to that many training rows in the model file, if they lower the out-of-fold loss.
layers:
  - {type: fc, size: $width, act: silu, sparsity: $sparsity}
  - {type: dropout, rate: $dropout}
  - {type: fc, size: $width, act: silu}
  - {type: dropout, rate: $dropout}
  - {type: fc, size: $width, act: silu}
head: {type: fc, size: $outputs}
optimizer: {type: adamw, lr: $lr, weight_decay: 0.1, average: 0.2}
train: {batch_size: $batch_size, folds: $folds, schedule: one_cycle, kernel_ridge: $kernel_ridge}
budget: {steps: $steps, epochs: [3, 50]}
