# A small CRNN (Shi et al., 2015), which reads a line of text with the CTC loss. The pooling leaves one row of 32 positions.
# The targets' alphabet determines the last layer's size.
blocks:
  stage:
    layers:
      - {type: conv, num_filters: $filters, filter_size: 3, padding: 1, bias: false}
      - {type: batch_norm, act: relu}
      - {type: pool, size: $pooling}
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 64, img_size_y: 8}}
  - {name: stage1, block: stage, filters: 32, pooling: 2}
  - {name: stage2, block: stage, filters: 64, pooling: [2, 1]}
  - {name: stage3, block: stage, filters: 64, pooling: [2, 1]}
  - {name: columns, type: reshape, shape: [32, 64]}
  - {type: lstm, size: 64, bidirectional: true}
  - {name: logits, type: fc, size: 11, flatten: false}
loss: ctc
optimizer: {type: adamw, lr: 1e-2, clip_norm: 5}
train: {batch_size: 32, epochs: 8, schedule: one_cycle}
data: {type: digit_strips}
