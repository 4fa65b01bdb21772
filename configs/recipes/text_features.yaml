# Text, with a frozen sentence encoder: an MLP on its embedding of the first tokens, beside the TF-IDF of all of them.
defaults: {eps: 1e-8, bag_lr_scale: 6}
layers:
  - {name: sentence_norm, type: batch_norm}
  - {type: dropout, rate: 0.25}
  - {name: hidden, type: fc, size: 512, act: relu, lr_scale: $dense_lr_scale}
  - {name: sentence_dropout, type: dropout, rate: 0.4}
  - {name: ngrams, type: ngram_bag, size: $size, buckets: $buckets, lr_scale: $bag_lr_scale, inputs: [$input]}
  - {name: merged, type: concat, inputs: [sentence_dropout, ngrams]}
head: {type: fc, size: $outputs, lr_scale: $dense_lr_scale}
losses: {cross_entropy: {label_smoothing: 0.1}}
optimizer: {type: adam, lr: 3e-3, eps: $eps}
train: {batch_size: $batch_size, schedule: one_cycle, folds: $folds}
budget: {steps: 150, epochs: [$epochs, 20]}
