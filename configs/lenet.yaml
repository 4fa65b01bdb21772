# LeNet (LeCun et al., 1998), with the sizes of Caffe's MNIST example.
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: conv1, type: conv, num_filters: 20, filter_size: 5}
  - {type: pool, pool_type: max, size: 2}
  - {name: conv2, type: conv, num_filters: 50, filter_size: 5}
  - {type: pool, pool_type: max, size: 2}
  - {name: hidden, type: fc, size: 500, act: relu}
  - {name: scores, type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5e-4}
train: {batch_size: 64, epochs: 10, schedule: cosine}
data: {type: mnist}
