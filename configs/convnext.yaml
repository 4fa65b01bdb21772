# A small ConvNeXt (Liu et al., 2022) for Fashion-MNIST.
blocks:
  convnext:
    layers:
      - {name: depthwise, type: conv, num_filters: $width, groups: $width, filter_size: 7, padding: 3}
      - {name: norm, type: layer_norm, eps: 1e-6}
      - {name: expand, type: fc, size: $width * 4, flatten: false, act: gelu}
      - {name: project, type: fc, size: $width, flatten: false}
      - {name: layer_scale, type: expression, formula: "gain * x", params: {gain: 0.1}}
      - {name: drop, type: drop_path, rate: 0.05}
      - {name: sum, type: addto, inputs: [input, drop]}
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: stem, type: conv, num_filters: 32, filter_size: 4, stride: 4}
  - {name: stem_norm, type: layer_norm, eps: 1e-6}
  - {name: stage1, block: convnext, width: 32, repeat: 2}
  - {name: down_norm, type: layer_norm, eps: 1e-6}
  - {name: down, type: conv, num_filters: 64, filter_size: 2, stride: 2, padding: 1}
  - {name: stage2, block: convnext, width: 64, repeat: 2}
  - {type: global_pool, pool_type: avg}
  - {name: head_norm, type: layer_norm, eps: 1e-6}
  - {name: scores, type: fc, size: 10}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
train: {batch_size: 128, epochs: 2, schedule: one_cycle, best: accuracy}
data: {type: fashion_mnist, validation: 0.05}
