layers:
  - {name: reads_file, type: data, image_conf: {channels: 3, img_size: 16, img_size_y: 12}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: same, bias: false}
  - {name: batch_norm_1, type: batch_norm, act: relu}
  - {name: pool_1, type: pool, pool_type: max, size: 2}
  - {name: conv_2, type: conv, num_filters: 4, filter_size: 3, padding: same, bias: false}
  - {name: batch_norm_2, type: batch_norm, act: relu}
  - {name: pool_2, type: pool, pool_type: max, size: 2}
  - {name: fc_1, type: fc, size: 4, act: relu}
  - {name: dropout_1, type: dropout, rate: 0.2}
  - {name: row, type: data, size: 17}
  - {name: fc_2, type: fc, size: 4, act: silu, sparsity: 0.13}
  - {name: dropout_2, type: dropout, rate: 0.25}
  - {name: fc_3, type: fc, size: 4, act: silu}
  - {name: dropout_3, type: dropout, rate: 0.25}
  - {name: fc_4, type: fc, size: 4, act: silu}
  - {name: joined, type: concat, inputs: [dropout_1, fc_4]}
  - {name: mixed, type: fc, size: 4, act: relu}
  - {name: output, type: fc, size: 2}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.003}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: table, path: /data/table_images/data.csv, target: label, augment: {shift: 1}, inputs: {reads_file: {column: file, type: pictures, framing: {resize: stretch}}}, validation: 0.15}
