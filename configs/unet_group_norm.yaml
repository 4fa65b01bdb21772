# A U-Net with group normalization (Wu and He, 2018), which does not depend on the batch size, and SiLU.
# It segments two classes. To train it, add a `data` section with images and masks.
blocks:
  double_conv:
    layers:
      - {name: conv1, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm1, type: group_norm, groups: $filters // 4, act: silu}
      - {name: conv2, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm2, type: group_norm, groups: $filters // 4, act: silu}
  up:
    layers:
      - {name: resize, type: bilinear_interp, scale: 2, inputs: [input]}
      - {name: join, type: concat, inputs: [resize, input_2]}
      - {name: mix, block: double_conv, filters: $filters}
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 96}}
  - {name: down1, block: double_conv, filters: 16}
  - {type: pool, pool_type: max, size: 2}
  - {name: down2, block: double_conv, filters: 32}
  - {type: pool, pool_type: max, size: 2}
  - {name: bottom, block: double_conv, filters: 64}
  - {name: up2, block: up, inputs: [bottom, down2], filters: 32}
  - {name: up1, block: up, inputs: [up2, down1], filters: 16}
  - {name: scores, type: conv, num_filters: 2, filter_size: 1}
loss: {type: sum, losses: [cross_entropy, dice]}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: 8, epochs: 4, schedule: one_cycle}
