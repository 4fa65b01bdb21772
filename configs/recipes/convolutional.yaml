# A convolutional network for signals, images or volumes, from scratch. Each stage halves the spatial size.
blocks:
  stage:
    layers:
      - {type: conv, num_filters: $filters, filter_size: $kernel_size, padding: same, bias: false}
      - {type: batch_norm, act: relu}
      - {type: pool, pool_type: max, size: 2}
layers:
  - {name: stage1, block: stage, filters: 32}
  - {name: stage2, block: stage, filters: 64, when: $stage2}
  - {name: stage3, block: stage, filters: 128, when: $stage3}
  - {name: stage4, block: stage, filters: 256, when: $stage4}
  - {type: global_pool, pool_type: avg, when: $average}
  - {type: fc, size: 128, act: relu, when: $flatten}
  - {type: dropout, rate: 0.2}
head: {type: fc, size: $outputs}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: $batch_size, schedule: one_cycle}
budget: {steps: 4000, epochs: [5, 40]}
