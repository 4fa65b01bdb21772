# A small MLP-Mixer (Tolstikhin et al., 2021) for Fashion-MNIST: 16 patches of 7x7 pixels.
blocks:
  mlp:
    layers:
      - {name: expand, type: fc, size: $size * 2, flatten: false, act: gelu}
      - {name: project, type: fc, size: $size, flatten: false}
  mixer:
    layers:
      - {name: token_norm, type: layer_norm}
      - {name: to_tokens, type: transpose, axes: [1, 0]}
      - {name: token_mlp, block: mlp, size: $tokens}
      - {name: to_channels, type: transpose, axes: [1, 0]}
      - {name: token_sum, type: addto, inputs: [input, to_channels]}
      - {name: channel_norm, type: layer_norm}
      - {name: channel_mlp, block: mlp, size: $width}
      - {name: channel_sum, type: addto, inputs: [token_sum, channel_mlp]}
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: patches, type: conv, num_filters: 64, filter_size: 7, stride: 7}
  - {name: tokens, type: reshape, shape: [16, 64]}
  - {name: mixer, block: mixer, tokens: 16, width: 64, repeat: 4}
  - {name: head_norm, type: layer_norm}
  - {type: global_pool, pool_type: avg}
  - {name: scores, type: fc, size: 10}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
train: {batch_size: 128, epochs: 3, schedule: one_cycle, best: accuracy}
data: {type: fashion_mnist, validation: 0.05}
