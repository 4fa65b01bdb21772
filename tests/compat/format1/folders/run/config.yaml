layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 8}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: 1, act: relu}
  - {name: global_pool_1, type: global_pool}
  - {name: fc_1, type: fc, size: 2}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.03}
train: {batch_size: 4, epochs: 5, seed: 0, schedule: null, metrics: [], best: loss, patience: null, threads: 1, device: cpu, tensorboard: false}
data: {type: folders, path: /data/folders/data, validation: 0.4, augment: {flip: true}}
