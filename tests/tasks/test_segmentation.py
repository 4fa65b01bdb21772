from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl


def test_dice_is_of_a_thin_dark_foreground(cli):
    rng = np.random.default_rng(0)
    for directory in ("set/masks", "set/images"):
        Path(directory).mkdir(parents=True)
    for index in range(12):
        mask = np.full((16, 16), 255, np.uint8)
        mask[rng.integers(16)] = 0
        Image.fromarray(mask).save(f"set/masks/{index}.png")
        Image.fromarray(mask // 4 + rng.integers(0, 120, mask.shape, np.uint8)).save(
            f"set/images/{index}.png"
        )
    cli.init_and_train("set", "--pretrained", "none", overrides=["train.epochs=3"])
    metrics = cli.evaluate()
    assert metrics["dice"] == pytest.approx({row["name"]: row["f1"] for row in metrics["classes"]}["0"])


def make_instance_masks(count=40):
    """Return images of bright squares, and masks that number the squares."""
    rng = np.random.default_rng(0)
    masks = np.zeros((count, 16, 16), np.int32)
    for mask in masks:
        for instance_id, cell in enumerate(rng.choice(16, rng.integers(1, 10), replace=False), 1):
            mask[cell // 4 * 4 :, cell % 4 * 4 :][:3, :3] = instance_id
    images = (masks > 0) + rng.normal(0, 0.1, masks.shape)
    return images[..., None].astype(np.float32), masks


@pytest.mark.parametrize("encoding", ["0 and 255", "one-hot", "instances"])
def test_mask_arrays_in_common_encodings(cli, encoding):
    images, masks = make_instance_masks()
    foreground = (masks > 0).astype(np.uint8)
    encoded = {"0 and 255": 255 * foreground, "one-hot": np.eye(2)[foreground], "instances": masks}[encoding]
    np.savez("set.npz", x=images, y=encoded)
    cli.init_and_train("set.npz", overrides=["train.epochs=10"])
    model = minidl.load("run")
    assert (model.pipeline.task, model.pipeline.output_shape[-1]) == ("segmentation", 2)
    expected = encoded if encoding == "0 and 255" else foreground
    assert np.mean(model.predict(images).predictions == expected) > 0.97
