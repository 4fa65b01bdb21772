# A prediction for each time step of a signal. Dilated convolutions give a receptive field of 121 steps.
blocks:
  dilated:
    layers:
      - {type: conv, num_filters: 64, filter_size: 5, dilation: $dilation, padding: same, bias: false}
      - {type: batch_norm, act: relu}
layers:
  - {name: dilated1, block: dilated, dilation: 1}
  - {name: dilated2, block: dilated, dilation: 3}
  - {name: dilated3, block: dilated, dilation: 8}
  - {name: dilated4, block: dilated, dilation: 18}
  - {name: merged, type: concat, inputs: [dilated1, dilated4]}
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: adamw, lr: 3e-3}
train: {batch_size: $batch_size, schedule: one_cycle}
budget: {steps: 2000, epochs: [5, 100]}
