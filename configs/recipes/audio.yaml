# Spectrograms, as images of time by frequency. Each stage halves both axes; global pooling is over time only.
blocks:
  audio_stage:
    layers:
      - {type: conv, num_filters: $filters, filter_size: 3, padding: same, bias: false}
      - {type: batch_norm, act: relu}
      - {type: pool, pool_type: max, size: 2}
layers:
  - {name: stage1, block: audio_stage, filters: 16}
  - {name: stage2, block: audio_stage, filters: 32}
  - {name: stage3, block: audio_stage, filters: 64}
  - {type: conv, num_filters: 128, filter_size: [3, $band_count], padding: [1, 0], bias: false}
  - {type: batch_norm, act: relu}
  - {type: global_pool, pool_type: max}
  - {type: dropout, rate: 0.2}
head: {type: fc, size: $outputs}
losses: {cross_entropy: {label_smoothing: 0.1}}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: 32, schedule: one_cycle, folds: $folds}
budget: {steps: $steps, epochs: [5, 60]}
