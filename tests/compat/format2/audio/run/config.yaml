layers:
  - {name: sound, type: data, image_conf: {channels: 1, img_size: 32}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: same, bias: false}
  - {name: batch_norm_1, type: batch_norm, act: relu}
  - {name: pool_1, type: pool, pool_type: max, size: 2}
  - {name: conv_2, type: conv, num_filters: 4, filter_size: 3, padding: same, bias: false}
  - {name: batch_norm_2, type: batch_norm, act: relu}
  - {name: pool_2, type: pool, pool_type: max, size: 2}
  - {name: conv_3, type: conv, num_filters: 4, filter_size: 3, padding: same, bias: false}
  - {name: batch_norm_3, type: batch_norm, act: relu}
  - {name: pool_3, type: pool, pool_type: max, size: 2}
  - {name: conv_4, type: conv, num_filters: 4, filter_size: [3, 4], padding: [1, 0], bias: false}
  - {name: batch_norm_4, type: batch_norm, act: relu}
  - {name: global_pool_1, type: global_pool, pool_type: max}
  - {name: dropout_1, type: dropout, rate: 0.2}
  - {name: output, type: fc, size: 2}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 0.003}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: sounds, path: /data/audio/data, sample_rate: 8000}
