# Segmentation with a decoder on the patch features of a frozen vision transformer. A shallow branch from the
# image adds the high-resolution detail for object boundaries.
blocks:
  conv_bn:
    defaults: {size: 3, stride: 1}
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: $size, stride: $stride, padding: same, bias: false}
      - {name: norm, type: batch_norm, act: relu}
layers:
  - {name: patch_grid, block: patch_image}
  - {name: patch_dropout, type: dropout, rate: 0.1}
  - {name: projection, block: conv_bn, filters: 128, size: 1}
  - {name: context, block: conv_bn, filters: 128}
  - {name: upconv, type: conv_transpose, num_filters: 32, filter_size: 3, stride: 3, bias: false}
  - {name: upconv_norm, type: batch_norm, act: relu}
  - {name: semantic, block: conv_bn, filters: 32}
  - {name: detail, block: conv_bn, filters: 16, size: 5, stride: 2, inputs: [image]}
  - {name: upsampled, type: bilinear_interp, size_of: detail, inputs: [semantic]}
  - {name: merged, type: concat, inputs: [upsampled, detail]}
  - {name: refinement, block: conv_bn, filters: 16}
  - {name: full_resolution, type: bilinear_interp, size_of: image}
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: muon, lr: 1e-2, weight_decay: 0.1}
losses: {cross_entropy: {class_weights: balanced, balance: 0.3}}
train: {batch_size: 4, schedule: {type: one_cycle, peak: 0.15}, best: iou}
budget: {steps: 900, epochs: [4, 50]}
