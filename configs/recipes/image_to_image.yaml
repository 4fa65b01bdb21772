# Image to image: convolutions at a reduced resolution predict a correction to the input.
# None is padded, so the output is the center of the tile, and tiles join without seams.
blocks:
  residual:
    layers:
      - {name: conv1, type: conv, num_filters: 32, filter_size: 3, act: relu}
      - {name: conv2, type: conv, num_filters: 32, filter_size: 3}
      - {name: center, type: crop, size_of: conv2, inputs: [input]}
      - {name: sum, type: addto, inputs: [center, conv2]}
layers:
  - {name: stem, type: conv, num_filters: 32, filter_size: $first_size, stride: $stride}
  - {name: body, block: residual, repeat: 3}
  - {name: subpixels, type: conv, num_filters: $subpixel_count, filter_size: 3, init: zeros}
  - {name: correction, type: pixel_shuffle, factor: $factor}
  - {name: shortcut, type: expression, formula: "gain * x", params: {gain: 1.0}, inputs: [image], when: $keeps_channels}
  - {name: shortcut, type: conv, num_filters: $channel_count, filter_size: 1, inputs: [image], when: $changes_channels}
  - {name: upscaled, type: bilinear_interp, scale: $scale, align_corners: false, when: $is_upscaled}
  - {name: center, type: crop, size_of: correction}
head: {type: addto, inputs: [center, correction]}
optimizer: {type: muon, lr: 4e-3, weight_decay: 0.01}
train: {batch_size: 4, schedule: {type: one_cycle, peak: 0.1}}
budget: {steps: 2200, epochs: [1, 100]}
