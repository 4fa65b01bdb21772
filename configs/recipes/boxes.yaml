# Detection: a feature pyramid joins the feature maps at 1/8, 1/16 and 1/32 of the input's size, and an anchor-free
# head predicts on the first. Without a pretrained network, `stem` and `stages` compute the features.
defaults: {has_stem: false, has_stages: false, has_patches: false, fine: fine_features, coarse: coarse_features}
blocks:
  conv_bn:
    defaults: {size: 3, stride: 1}
    layers:
      - {name: conv, type: conv, num_filters: $filters, filter_size: $size, stride: $stride, padding: same, bias: false}
      - {name: norm, type: batch_norm, act: relu}
layers:
  - {name: coarse_features, block: patch_image, when: $has_patches}
  - {name: stem1, block: conv_bn, filters: 16, stride: 2, inputs: [image], when: $has_stem}
  - {name: stem2, block: conv_bn, filters: 32, stride: 2, when: $has_stem}
  - {name: stem3, block: conv_bn, filters: 64, stride: 2, when: $has_stem}
  - {name: fine_features, block: conv_bn, filters: 64, when: $has_stem}
  - {name: stage, block: conv_bn, filters: 96, stride: 2, when: $has_stages}
  - {name: coarse_features, block: conv_bn, filters: 96, when: $has_stages}
  - {name: coarse_lateral, block: conv_bn, filters: 64, size: 1, inputs: [$coarse]}
  - {name: context1, block: conv_bn, filters: 64, stride: 2}
  - {name: context2, block: conv_bn, filters: 64}
  - {name: context_upsampled, type: bilinear_interp, size_of: coarse_lateral, align_corners: false}
  - {name: coarse_sum, type: addto, inputs: [context_upsampled, coarse_lateral]}
  - {name: coarse_merged, block: conv_bn, filters: 64}
  - {name: fine_lateral, block: conv_bn, filters: 64, size: 1, inputs: [$fine]}
  - {name: coarse_upsampled, type: bilinear_interp, size_of: fine_lateral, align_corners: false, inputs: [coarse_merged]}
  - {name: fine_sum, type: addto, inputs: [coarse_upsampled, fine_lateral]}
  - {name: head1, block: conv_bn, filters: 64}
  - {name: head2, block: conv_bn, filters: 64}
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: muon, lr: 1e-2, weight_decay: 0.1}
train: {batch_size: $batch_size, schedule: {type: one_cycle, peak: 0.1}, best: map, mirrored: $mirrored}
data:
  augment: {flip: $flip, vertical_flip: $vertical_flip, crop: 0.85, brightness: 0.1, contrast: 0.1}
budget: {steps: $steps, epochs: [4, 100]}
