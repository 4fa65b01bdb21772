# Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017). It is downloaded, unless data.path=DIRECTORY names its IDX files.
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {type: conv, num_filters: 32, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {type: conv, num_filters: 64, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: pool, pool_type: max, size: 2}
  - {type: fc, size: 128, act: relu}
  - {type: fc, size: 10}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: 128, epochs: 5, seed: 0, schedule: one_cycle, best: accuracy}
data: {type: fashion_mnist, validation: 0.05}
