# Segmentation of volumes, from scratch: the shipped 3-D U-Net up to its last layer.
start: unet3d
head: {type: conv, num_filters: $outputs, filter_size: 1}
optimizer: {type: adamw, lr: 1e-2}
train: {batch_size: 2, schedule: one_cycle}
budget: {steps: 1000, epochs: [3, 60]}
