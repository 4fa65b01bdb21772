# Fine-tuning with a new head. The head is randomly initialized, so it has a higher learning rate.
head: {type: fc, size: $outputs, lr_scale: 10}
optimizer: {type: adamw, lr: 1e-3}
train: {batch_size: 16, schedule: one_cycle}
budget: {steps: 175, epochs: [3, 20]}
