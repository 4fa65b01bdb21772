# DINOv2's small vision transformer (Oquab et al., 2023), up to its 384 features. Its weights are an 88 MB download.
# The image's height and width may be any multiples of 14. To train a head on it:
#   minidl init photos/ --pretrained facebook/dinov2-small --out tune.yaml
blocks:
  transformer:
    layers:
      - {name: norm1, type: layer_norm, eps: 1e-6}
      - {name: attention, type: attention, heads: 6}
      - {name: scale1, type: scale}
      - {name: mixed, type: addto, inputs: [input, scale1]}
      - {name: norm2, type: layer_norm, eps: 1e-6}
      - {name: fc1, type: fc, size: 1536, flatten: false, act: gelu}
      - {name: fc2, type: fc, size: 384, flatten: false}
      - {name: scale2, type: scale}
      - {name: sum, type: addto, inputs: [mixed, scale2]}
  # Use it after `norm`, instead of the last two layers, to get the patch features as a feature map.
  patch_image:
    layers:
      - {name: tokens, type: slice, axis: 0, start: 1}
      - {name: image, type: reshape, size_of: patches}
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 224}}
  - {name: patches, type: conv, num_filters: 384, filter_size: 14, stride: 14}
  - {name: class_token, type: class_token}
  - {name: position, type: position}
  - {name: blocks, block: transformer, repeat: 12}
  - {name: norm, type: layer_norm, eps: 1e-6}
  - {name: first, type: slice, axis: 0, stop: 1}
  - {name: features, type: reshape, shape: [384]}
pretrained: facebook/dinov2-small
data:
  type: folders
  path: photos
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
  crop_fraction: 0.875
  interpolation: bicubic
