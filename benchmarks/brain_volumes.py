"""Cut nilearn's copy of the MNI ICBM152 2009a brain template into volumes for `unet3d`. It needs nilearn.

python benchmarks/brain_volumes.py brain.npz

The input is the T1 image, and each voxel's class is its most probable tissue: other, gray or white matter.
The template is symmetric, so one hemisphere is used. The splits are disjoint coronal slabs.
"""

import sys

import numpy as np
from nilearn import datasets

SIDE = 24
HEMISPHERE = np.s_[2:98, :216, :168]  # 4 x 9 x 7 cubes
SLABS = {"train": [0, 1, 3, 4, 6, 7, 8], "val": [2], "test": [5]}
MIN_TISSUE_FRACTION = 0.1  # leaves out the cubes around the brain


def cut_into_cubes(volume: np.ndarray) -> np.ndarray:
    """Return the hemisphere of `volume` as (slabs, cubes, SIDE, SIDE, SIDE)."""
    blocks = volume[HEMISPHERE].reshape(4, SIDE, 9, SIDE, 7, SIDE)
    return blocks.transpose(2, 0, 4, 1, 3, 5).reshape(9, -1, SIDE, SIDE, SIDE)


def main() -> None:
    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    image, gray, white = (cut_into_cubes(load().get_fdata(dtype=np.float32)) for load in loaders)
    masks = np.argmax([1 - gray - white, gray, white], 0).astype(np.uint8)
    arrays = {}
    for name, slabs in SLABS.items():
        has_tissue = (masks[slabs] > 0).mean((2, 3, 4)) > MIN_TISSUE_FRACTION
        arrays[f"x_{name}"] = image[slabs][has_tissue]
        arrays[f"y_{name}"] = masks[slabs][has_tissue]
    np.savez(sys.argv[1], allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
