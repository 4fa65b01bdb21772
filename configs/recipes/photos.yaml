# Images, from scratch, after the CIFAR-10 speed records (Jordan, 2024). Each stage halves the spatial size.
blocks:
  stage:
    layers:
      - {type: conv, num_filters: $filters, filter_size: 3, padding: same, bias: false}
      - {type: pool, pool_type: max, size: 2}
      - {name: norm1, type: batch_norm, act: relu}
      - {type: conv, num_filters: $filters, filter_size: 3, padding: same, bias: false}
      - {name: norm2, type: batch_norm, act: relu}
      - {type: addto, inputs: [norm1, norm2]}
layers:
  - {type: conv, num_filters: 16, filter_size: 3, stride: $stride, padding: same, bias: false}
  - {type: batch_norm, act: relu}
  - {name: stage1, block: stage, filters: 32}
  - {name: stage2, block: stage, filters: 96}
  - {name: stage3, block: stage, filters: 192}
  - {type: global_pool, pool_type: max}
head: {type: fc, size: $outputs}
optimizer: {type: muon, lr: 1e-2, weight_decay: 0.4, momentum: 0.9}
losses: {cross_entropy: {label_smoothing: 0.2}}
train: {batch_size: $batch_size, schedule: {type: one_cycle, peak: 0.15}, mirrored: true}
budget: {steps: 3500, epochs: [4, 60]}
