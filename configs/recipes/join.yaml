# Late fusion of the features of several inputs.
layers:
  - {name: joined, type: concat, inputs: $features}
  - {name: fusion, type: fc, size: 128, act: relu}
head: {type: fc, size: $outputs}
