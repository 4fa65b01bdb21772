layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 12}}
  - {name: stem, type: conv, num_filters: 8, filter_size: 5, act: relu, frozen: true}
  - {name: features, type: global_pool}
  - {name: output, type: fc, size: 2}
loss: {type: cross_entropy}
optimizer: {type: adam, lr: 0.02, average: 0.2}
train: {batch_size: 16, epochs: 4, seed: 0, schedule: null, metrics: [], best: loss, patience: null, folds: 2, mirrored: false, calibrate: null, threads: 1, device: cpu, tensorboard: false}
data: {type: arrays, path: /data/pretrained_prefix/data.npz}
pretrained: {source: /data/pretrained_prefix/weights.safetensors, new: [output]}
