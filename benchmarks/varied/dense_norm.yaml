# A table, with batch norm after each dense layer, at a large batch.
layers:
  - {type: data, size: 93}
  - {type: fc, size: 300, bias: false}
  - {type: batch_norm, act: relu}
  - {type: fc, size: 200, bias: false}
  - {type: batch_norm, act: relu}
  - {type: fc, size: 100, bias: false}
  - {type: batch_norm, act: relu}
  - {type: fc, size: 9}
loss: cross_entropy
optimizer: {type: adamw, lr: 0.001}
train: {batch_size: 512}
