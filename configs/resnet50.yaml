# ResNet-50 (He et al., 2016), with the tensor names of timm and torchvision, and timm's preprocessing.
# It starts from random weights unless you add `pretrained: timm/resnet50.a1_in1k`. To fine-tune it:
#   minidl init photos/ --pretrained timm/resnet50.a1_in1k --out tune.yaml
blocks:
  bottleneck:
    defaults: {stride: 1, project: false}
    layers:
      - {name: conv1, type: conv, num_filters: $narrow, filter_size: 1, bias: false}
      - {name: bn1, type: batch_norm, act: relu}
      - {name: conv2, type: conv, num_filters: $narrow, filter_size: 3, stride: $stride, padding: 1, bias: false}
      - {name: bn2, type: batch_norm, act: relu}
      - {name: conv3, type: conv, num_filters: $wide, filter_size: 1, bias: false}
      - {name: bn3, type: batch_norm}
      - {name: downsample.0, type: conv, inputs: [input], num_filters: $wide, filter_size: 1, stride: $stride, bias: false, when: $project}
      - {name: downsample.1, type: batch_norm, when: $project}
      - {name: sum, type: addto, inputs: [bn3, downsample.1], act: relu}
layers:
  - {name: image, type: data, image_conf: {channels: 3, img_size: 224}}
  - {name: conv1, type: conv, num_filters: 64, filter_size: 7, stride: 2, padding: 3, bias: false}
  - {name: bn1, type: batch_norm, act: relu}
  - {name: maxpool, type: pool, pool_type: max, size: 3, stride: 2, padding: 1}
  - {name: layer1, block: bottleneck, narrow: 64, wide: 256, repeat: 3, first: {project: true}}
  - {name: layer2, block: bottleneck, narrow: 128, wide: 512, repeat: 4, first: {stride: 2, project: true}}
  - {name: layer3, block: bottleneck, narrow: 256, wide: 1024, repeat: 6, first: {stride: 2, project: true}}
  - {name: layer4, block: bottleneck, narrow: 512, wide: 2048, repeat: 3, first: {stride: 2, project: true}}
  - {name: features, type: global_pool, pool_type: avg}
  - {name: fc, type: fc, size: 1000}
loss: cross_entropy
optimizer: {type: adamw, lr: 1e-3}
train: {batch_size: 32, epochs: 10, schedule: one_cycle}
data:
  type: folders
  path: photos
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
  crop_fraction: 0.95
  interpolation: bicubic
