"""The segmentation source: images paired with masks or annotations."""
