# An embedding of Fashion-MNIST, trained with the triplet loss of FaceNet (Schroff et al., 2015).
# `predict` returns unit vectors, in which images of one class are near each other.
blocks:
  stage:
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm, type: batch_norm, act: relu}
      - {name: pool, type: pool, pool_type: max, size: 2}
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: stage1, block: stage, filters: 16}
  - {name: stage2, block: stage, filters: 32}
  - {name: hidden, type: fc, size: 128, act: relu}
  - {name: projection, type: fc, size: 32}
  - {name: embedding, type: l2_normalize}
loss: {type: triplet, margin: 0.2}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: 64, epochs: 3, schedule: one_cycle, best: neighbor_accuracy}
data: {type: fashion_mnist, validation: 0.05}
