# An embedding for a column of many ids, such as users or items. Adam's L2 penalty shrinks the rare ids' most.
layers:
  - {type: embedding, size: 16}
  - {type: reshape, shape: [16]}
head: {type: fc, size: $outputs}
optimizer: {type: adam, lr: 0.01, weight_decay: $weight_decay, average: 0.2}
train: {batch_size: 1024, folds: $folds, schedule: one_cycle}
budget: {steps: $steps, epochs: [3, 40]}
