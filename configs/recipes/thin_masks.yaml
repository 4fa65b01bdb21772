# Segmentation of structures that are narrower than a vision transformer's patch. A U-Net on the image finds the
# detail, and the frozen transformer's patch features join it at its lowest resolution.
blocks:
  conv_bn:
    defaults: {size: 3}
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: $size, padding: same, bias: false}
      - {name: norm, type: batch_norm, act: relu}
  down:
    layers:
      - {name: pool, type: pool, size: 2, ceil_mode: true}
      - {name: convs, block: conv_bn, filters: $filters, repeat: 2}
  up:
    defaults: {depth: 1}
    layers:
      - {name: narrow, type: conv, num_filters: $filters, filter_size: 1, bias: false, inputs: [input]}
      - {name: resize, type: bilinear_interp, size_of: input_2, align_corners: false}
      - {name: sum, type: addto, inputs: [resize, input_2]}
      - {name: convs, block: conv_bn, filters: $filters, repeat: $depth}
layers:
  - {name: patch_grid, block: patch_image}
  - {name: patch_dropout, type: dropout, rate: 0.1}
  - {name: projection, block: conv_bn, filters: 64, size: 1}
  - {name: down1, block: conv_bn, filters: 16, repeat: 2, inputs: [image]}
  - {name: down2, block: down, filters: 32}
  - {name: down3, block: down, filters: 64}
  - {name: down4, block: down, filters: 64}
  - {name: up4, block: up, filters: 64, inputs: [projection, down4]}
  - {name: up3, block: up, filters: 64, inputs: [up4, down3]}
  - {name: up2, block: up, filters: 32, depth: 2, inputs: [up3, down2]}
  - {name: up1, block: up, filters: 16, depth: 2, inputs: [up2, down1]}
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: muon, lr: 1e-2, weight_decay: 0.05}
# A few validation images often favor a noisy early epoch, so only the annealed ones compete.
train: {batch_size: 8, schedule: {type: one_cycle, peak: 0.15}, best: dice, best_from: 0.9}
budget: {steps: 2400, epochs: [2, 60]}
