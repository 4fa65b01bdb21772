# Needs --plugin examples/cython_layer/softsign.py
layers:
  - {type: data, image_conf: {channels: 1, img_size: 8}}
  - {type: fc, size: 64, act: softsign}
  - {type: fc, size: 10}
optimizer: {type: adam, lr: 1e-2}
train: {epochs: 5}
data: {type: digits}
