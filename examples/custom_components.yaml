# Needs --plugin examples/custom_components.py
layers:
  - {type: data, size: 1}
  - {type: fc, size: 32, act: tanh}
  - {type: fc, size: 32, act: tanh}
  - {type: fc, size: 1}
loss: log_cosh
optimizer: {type: signum, lr: 3e-3}
train: {epochs: 20, schedule: cosine, metrics: [close]}
data: {type: wave}
