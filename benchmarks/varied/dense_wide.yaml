# A million weights at a small batch, so that the update costs as much as the matrix multiplications.
layers:
  - {type: data, size: 784}
  - {type: fc, size: 1000, act: relu}
  - {type: dropout, rate: 0.2}
  - {type: fc, size: 250, act: tanh}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: adam, lr: 0.001}
train: {batch_size: 20}
