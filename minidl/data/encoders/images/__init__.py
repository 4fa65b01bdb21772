"""The image encoder, with resizing and tiling."""
