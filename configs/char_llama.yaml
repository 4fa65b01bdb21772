# A small Llama (Touvron et al., 2023) on characters: RMS norm, rotary positions, grouped keys and SwiGLU, with no bias.
# The text determines the vocabulary and the last layer's size.
#   minidl train char_llama data.path=book.txt --out runs/book && minidl sample runs/book
blocks:
  decoder:
    layers:
      - {type: rms_norm}
      - {name: attention, type: attention, heads: 6, kv_heads: 2, rotary: true, causal: true, bias: false}
      - {name: residual, type: addto, inputs: [input, attention]}
      - {name: norm, type: rms_norm}
      - {name: gate, type: fc, size: 256, flatten: false, bias: false, act: silu}
      - {name: up, type: fc, size: 256, flatten: false, bias: false, inputs: [norm]}
      - {type: multiply, inputs: [gate, up]}
      - {name: down, type: fc, size: 96, flatten: false, bias: false}
      - {type: addto, inputs: [residual, down]}
layers:
  - {name: text, type: data, token_conf: {vocabulary: 66, length: 64}}
  - {type: embedding, size: 96, init: {type: normal, std: 0.3}}
  - {name: blocks, block: decoder, repeat: 2}
  - {type: rms_norm}
  - {name: logits, type: fc, size: 66, flatten: false, bias: false}
optimizer: {type: adamw, lr: 6e-3, betas: [0.9, 0.99], clip_norm: 1}
train: {batch_size: 12, epochs: 2, schedule: one_cycle}
data: {type: text, path: book.txt}
