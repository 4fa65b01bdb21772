# A character-level LSTM language model. The text determines the vocabulary and the last layer's size.
#   minidl train char_lstm data.path=book.txt --out runs/book && minidl sample runs/book
layers:
  - {name: text, type: data, token_conf: {vocabulary: 66, length: 64}}
  - {type: embedding, size: 64, deviation: 1}
  - {type: lstm, size: 256}
  - {name: scores, type: fc, size: 66, flatten: false}
optimizer: {type: adamw, lr: 1e-2, clip_norm: 1}
train: {batch_size: 16, epochs: 3, schedule: one_cycle}
data: {type: text, path: book.txt}
