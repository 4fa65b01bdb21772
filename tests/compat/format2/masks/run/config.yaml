layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 16}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: 1}
  - {name: batch_norm_1, type: batch_norm, act: relu}
  - {name: output, type: conv, num_filters: 2, filter_size: 1}
loss: {type: sum, losses: [cross_entropy, dice]}
optimizer: {type: adam, lr: 0.02}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: {type: one_cycle, peak: 0.15}, metrics: [], best: loss, patience: null, folds: 1, mirrored: true, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: masks, path: /data/masks/data, labels: [0, 255], augment: {flip: true, shift: 4, brightness: 0.1}, validation: 0.15}
