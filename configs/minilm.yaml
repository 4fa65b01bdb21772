# The sentence encoder all-MiniLM-L6-v2 (Wang et al., 2020; Reimers and Gurevych, 2019), up to its 384 features.
# Its weights are a 91 MB download. The maximum length may be up to 512. To train a head on it:
#   minidl init sentences.csv --target label --pretrained sentence-transformers/all-MiniLM-L6-v2 --out tune.yaml
blocks:
  transformer:
    layers:
      - {name: attention, type: attention, heads: 12}
      - {name: mixed, type: addto, inputs: [input, attention]}
      - {name: norm1, type: layer_norm, eps: 1e-12}
      - {name: fc1, type: fc, size: 1536, flatten: false, act: gelu}
      - {name: fc2, type: fc, size: 384, flatten: false}
      - {name: sum, type: addto, inputs: [norm1, fc2]}
      - {name: norm2, type: layer_norm, eps: 1e-12}
layers:
  - {name: text, type: data, token_conf: {vocabulary: 30522, length: 256}}
  - {name: embedding, type: embedding, size: 384}
  - {name: position, type: position}
  - {name: norm, type: layer_norm, eps: 1e-12}
  - {name: blocks, block: transformer, repeat: 6}
  - {name: features, type: global_pool, pool_type: avg}
pretrained: sentence-transformers/all-MiniLM-L6-v2
