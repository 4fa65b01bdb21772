# A small 3-D U-Net (Cicek et al., 2016): segmentation of volumes whose sides are multiples of 4, with three classes.
#   minidl train unet3d data.path=volumes.npz --out runs/volumes
blocks:
  double_conv:
    layers:
      - {name: conv1, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm1, type: batch_norm, act: relu}
      - {name: conv2, type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {name: norm2, type: batch_norm, act: relu}
  up:
    layers:
      - {name: resize, type: conv_transpose, num_filters: $filters, filter_size: 2, stride: 2, inputs: [input]}
      - {name: join, type: concat, inputs: [resize, input_2]}
      - {name: mix, block: double_conv, filters: $filters}
layers:
  - {name: volume, type: data, image_conf: {channels: 1, img_size: 24, img_size_z: 24}}
  - {name: down1, block: double_conv, filters: 16}
  - {type: pool, size: 2}
  - {name: down2, block: double_conv, filters: 32}
  - {type: pool, size: 2}
  - {name: bottom, block: double_conv, filters: 64}
  - {name: up2, block: up, inputs: [bottom, down2], filters: 32}
  - {name: up1, block: up, inputs: [up2, down1], filters: 16}
  - {name: logits, type: conv, num_filters: 3, filter_size: 1}
loss: cross_entropy
optimizer: {type: adamw, lr: 1e-2}
train: {batch_size: 2, epochs: 5, schedule: one_cycle}
data: {type: arrays, path: volumes.npz}
