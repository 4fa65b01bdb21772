# Segmentation by dilated convolutions and one bilinear resize, on non-square images.
layers:
  - {type: data, image_conf: {channels: 3, img_size: 110, img_size_y: 70}}
  - {type: conv, num_filters: 20, filter_size: 3, stride: 2, padding: 1, act: relu}
  - {type: conv, num_filters: 36, filter_size: 3, padding: 1, bias: false}
  - {type: batch_norm, act: relu}
  - {type: conv, num_filters: 36, filter_size: 3, padding: 2, dilation: 2, bias: false}
  - {type: batch_norm, act: relu}
  - {type: conv, num_filters: 36, filter_size: 3, padding: 4, dilation: 4, act: relu}
  - {type: conv, num_filters: 6, filter_size: 1}
  - {type: bilinear_interp, out_size_x: 110, out_size_y: 70, align_corners: false}
loss: cross_entropy
optimizer: {type: adam, lr: 0.001}
train: {batch_size: 6}
