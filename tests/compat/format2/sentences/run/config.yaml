layers:
  - {name: reads_review, type: data, token_conf: {vocabulary: 329, length: 32}}
  - {name: words, type: embedding, size: 4}
  - {name: dropout_1, type: dropout, rate: 0.3}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: same, act: relu}
  - {name: strongest, type: global_pool, pool_type: max}
  - {name: mean, type: global_pool, pool_type: avg, inputs: [words]}
  - {name: concat_1, type: concat, inputs: [strongest, mean]}
  - {name: dropout_2, type: dropout, rate: 0.5}
  - {name: output, type: fc, size: 2}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 0.005, weight_decay: 0.05}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: table, path: /data/sentences/data.csv, target: mood, inputs: {reads_review: {column: review, type: sentences, vocabulary: 2000}}}
