# A linear probe on a frozen vision transformer's class token and the mean of its patch tokens.
layers:
  - {name: patch_mean, type: global_pool, pool_type: avg, inputs: [norm]}
  - {name: probe_input, type: concat, inputs: [features, patch_mean]}
  - {name: probe_dropout, type: dropout, rate: 0.2}
head: {type: fc, size: $outputs}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.1}
losses: {cross_entropy: {label_smoothing: 0.1}}
train: {batch_size: 32, schedule: one_cycle, folds: 5, calibrate: true}
budget: {steps: 600, epochs: [10, 60]}
