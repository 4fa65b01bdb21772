layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 12}}
  - {name: conv_1, type: conv, num_filters: 4, filter_size: 3, padding: 1, act: relu}
  - {name: conv_2, type: conv, num_filters: 2, filter_size: 1}
loss: {type: sum, losses: [cross_entropy, dice]}
optimizer: {type: adam, lr: 0.03}
train: {batch_size: 4, epochs: 5, seed: 0, schedule: null, metrics: [], best: loss, patience: null, threads: 1, device: cpu, tensorboard: false}
data: {type: masks, path: /data/masks/data, validation: 0.25}
