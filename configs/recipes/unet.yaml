# Segmentation, from scratch: the shipped U-Net up to its last layer.
defaults: {mirrored: false}
start: unet
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: muon, lr: 1e-2, weight_decay: 0.05}
train: {batch_size: $batch_size, schedule: {type: one_cycle, peak: 0.15}, mirrored: $mirrored}
budget: {steps: 2400, epochs: [3, 60]}
