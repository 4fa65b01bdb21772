# After WRN-16-2 (Zagoruyko and Komodakis, 2016), for CIFAR-10, with pre-activation blocks.
blocks:
  widening:
    layers:
      - {name: active, type: batch_norm, act: relu}
      - {name: a, type: conv, num_filters: $filters, filter_size: 3, stride: $stride, padding: 1, bias: false}
      - {name: norm, type: batch_norm, act: relu}
      - {name: b, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: skip, type: conv, inputs: [active], num_filters: $filters, filter_size: 1, stride: $stride, bias: false}
      - {name: sum, type: addto, inputs: [b, skip]}
  residual:
    layers:
      - {name: active, type: batch_norm, act: relu}
      - {name: a, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm, type: batch_norm, act: relu}
      - {name: b, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: sum, type: addto, inputs: [b, input]}
layers:
  - {type: data, image_conf: {channels: 3, img_size: 32}}
  - {type: conv, num_filters: 16, filter_size: 3, padding: 1, bias: false}
  - {name: widen1, block: widening, filters: 32, stride: 1}
  - {name: stage1, block: residual, filters: 32}
  - {name: widen2, block: widening, filters: 64, stride: 2}
  - {name: stage2, block: residual, filters: 64}
  - {name: widen3, block: widening, filters: 128, stride: 2}
  - {name: stage3, block: residual, filters: 128}
  - {type: batch_norm, act: relu}
  - {type: global_pool, pool_type: avg}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, nesterov: true, weight_decay: 0.0005}
train: {batch_size: 32}
