# A character-level language model. Within minutes on a CPU, an LSTM reaches a lower loss than a transformer.
start: char_lstm
head: {type: fc, size: $outputs, flatten: false}
optimizer: {type: adamw, lr: 1e-2, clip_norm: 1}
train: {batch_size: 16, schedule: one_cycle}
budget: {steps: 3000, epochs: [1, 30]}
