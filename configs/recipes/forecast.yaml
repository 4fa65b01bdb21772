# An MLP corrects the structural forecast in channel 1. It starts at zero, and little data lowers its gain.
layers:
  # Only the latest changes: from a whole window, it would memorize the date.
  - {type: expression, formula: $recent_formula}
  - {type: dropout, rate: 0.3}
  - {type: fc, size: 128, act: relu, bias: false}
  - {type: fc, size: 128, act: relu, bias: false}
  - {type: fc, size: $horizon, bias: false, init: zeros}
  - {name: correction, type: expression, formula: $gain_formula}
  - {name: structural, type: expression, inputs: [$input], formula: $structural_formula}
  # The effect of the known columns on their own step.
  - {when: $has_known, type: expression, inputs: [$input], formula: $known_formula}
  - {when: $has_known, type: fc, size: 32, flatten: false, act: relu}
  - {when: $has_known, type: fc, size: 1, flatten: false, init: zeros}
  - {when: $has_known, name: effects, type: expression, formula: "x[:, :, 0]"}
head: {type: addto, inputs: $terms}
optimizer: {type: adamw, lr: 0.001, weight_decay: 0.1}
train: {batch_size: 128, schedule: one_cycle}
budget: {steps: 1500, epochs: [10, 60]}
