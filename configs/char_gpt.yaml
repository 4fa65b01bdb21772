# A small GPT (Radford et al., 2019) on characters. The text determines the vocabulary and the last layer's size.
#   minidl train char_gpt data.path=book.txt --out runs/book && minidl sample runs/book
blocks:
  transformer:
    layers:
      - {type: layer_norm}
      - {name: attention, type: attention, heads: 4, causal: true}
      - {name: mixed, type: addto, inputs: [input, attention]}
      - {type: layer_norm}
      - {type: fc, size: 384, flatten: false, act: gelu}
      - {name: dense, type: fc, size: 96, flatten: false}
      - {type: addto, inputs: [mixed, dense]}
layers:
  - {name: text, type: data, token_conf: {vocabulary: 66, length: 64}}
  - {type: embedding, size: 96, deviation: 0.3}
  - {type: position, deviation: 0.3}
  - {name: blocks, block: transformer, repeat: 2}
  - {type: layer_norm}
  - {name: scores, type: fc, size: 66, flatten: false}
optimizer: {type: adamw, lr: 6e-3, betas: [0.9, 0.99], clip_norm: 1}
train: {batch_size: 12, epochs: 2, schedule: one_cycle}
data: {type: text, path: book.txt}
