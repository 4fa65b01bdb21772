layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 16, img_size_y: 12}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: 1}
  - {name: batch_norm_1, type: batch_norm, act: relu}
  - {name: global_pool_1, type: global_pool}
  - {name: fc_1, type: fc, size: 2}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.02}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle}, metrics: [], best: loss, patience: null, folds: 1, mirrored: true, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: folders, path: /data/images/data, resize: stretch, augment: {flip: true, shift: 1, brightness: 0.1}, validation: 0.15}
