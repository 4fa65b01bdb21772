# AlexNet (Krizhevsky et al., 2012), with its two groups and the paper's form of LRN.
# To train it, add a `data` section and set the last size to the number of classes.
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 227}}
  - {name: conv1, type: conv, num_filters: 96, filter_size: 11, stride: 4, act: relu}
  - {type: lrn, size: 5, alpha: 1e-4, beta: 0.75, k: 2, convention: matconvnet}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: conv2, type: conv, num_filters: 256, filter_size: 5, padding: 2, groups: 2, act: relu}
  - {type: lrn, size: 5, alpha: 1e-4, beta: 0.75, k: 2, convention: matconvnet}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: conv3, type: conv, num_filters: 384, filter_size: 3, padding: 1, act: relu}
  - {name: conv4, type: conv, num_filters: 384, filter_size: 3, padding: 1, groups: 2, act: relu}
  - {name: conv5, type: conv, num_filters: 256, filter_size: 3, padding: 1, groups: 2, act: relu}
  - {type: pool, pool_type: max, size: 3, stride: 2}
  - {name: fc6, type: fc, size: 4096, act: relu}
  - {type: dropout, rate: 0.5}
  - {name: fc7, type: fc, size: 4096, act: relu}
  - {type: dropout, rate: 0.5}
  - {name: fc8, type: fc, size: 1000}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5e-4}
train: {batch_size: 128, epochs: 90, schedule: cosine}
