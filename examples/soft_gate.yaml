# Needs --plugin examples/soft_gate.py
layers:
  - {type: data, image_conf: {channels: 1, img_size: 8}}
  - {type: conv, num_filters: 16, filter_size: 3, padding: 1}
  - {name: gate, type: soft_gate, start: 2.0}
  - {type: pool, pool_type: max, size: 2}
  - {type: fc, size: 10}
optimizer: {type: adam, lr: 1e-2}
train: {epochs: 5}
data: {type: digits}
monitor: {layers: [gate], every: 50}
