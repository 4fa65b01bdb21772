# Text, from scratch: a linear model on the TF-IDF of token n-grams. A well-conditioned head lets every class learn.
defaults: {eps: 1e-8, bag_lr_scale: 2}
layers:
  - {name: ngrams, type: ngram_bag, size: $size, ngrams: 3, buckets: $buckets, lr_scale: $bag_lr_scale}
head: {type: fc, size: $outputs, init: orthogonal, lr_scale: 6}
losses: {cross_entropy: {label_smoothing: 0.1}}
optimizer: {type: adam, lr: 5e-3, eps: $eps}
train: {batch_size: $batch_size, schedule: one_cycle, folds: $folds}
budget: {steps: 400, epochs: [$epochs, 20]}
