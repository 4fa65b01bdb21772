# Anomalies in images: each pretrained patch feature's distance from the nearest normal one (PatchCore, AnomalyDINO).
# A transformer's middle block adds color and texture. It has about the spread of the unit vectors as it is.
layers:
  - {name: patch_grid, block: patch_image, when: $has_tokens}
  - {name: directions, type: l2_normalize}
  - {name: middle_grid, block: patch_image, inputs: [blocks.5.sum], when: $has_tokens}
  - {name: patch_features, type: concat, inputs: [directions, middle_grid], when: $has_tokens}
head: {type: nearest_neighbors, size: $size}
train: {batch_size: 16, epochs: 1, refit: false}
