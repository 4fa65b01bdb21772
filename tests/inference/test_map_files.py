from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.small_data import make_dense_config

import minidl

ORANGE = np.array([245, 130, 32])


def train_on_squares(resize):
    """Train `run` on bright squares whose mask value is 255. Write new/a.png, and return its pixels."""
    rng = np.random.default_rng(0)
    for directory in ("set/images", "set/masks", "new"):
        Path(directory).mkdir(parents=True)
    for index in range(12):
        mask = np.kron(rng.random((4, 4)) < 0.3, np.full((4, 4), 255)).astype(np.uint8)
        Image.fromarray(mask).save(f"set/masks/{index}.png")
        image = mask // 2 + rng.integers(40, size=mask.shape, dtype=np.uint8)
        Image.fromarray(image).save(f"set/images/{index}.png")
    layers = [
        {"type": "data", "image_conf": {"channels": 1, "img_size": 16}},
        {"type": "conv", "num_filters": 2, "filter_size": 1},
    ]
    data = {"type": "masks", "path": "set/images", "masks": "set/masks", "resize": resize}
    minidl.train(
        make_dense_config(0, 0) | {"layers": layers, "data": data}, "run", ["optimizer.lr=0.2"], quiet=True
    )
    image = rng.integers(40, size=(40, 56), dtype=np.uint8)
    image[10:30, 14:42] += 127
    Image.fromarray(image).save("new/a.png")
    return image


@pytest.mark.parametrize("resize", ["tile", "stretch"])
def test_overlays_and_probabilities_agree_with_the_mask(cli, resize):
    image = train_on_squares(resize)
    tifffile.imwrite("new/stack.tif", np.stack([image] * 5))
    result = cli.run("predict", "run", "new", "--overlays", "overlays", "--probabilities", "probabilities")
    assert "'0' is clear, '255' is orange" in result.stdout
    mask = np.asarray(Image.open("predictions/a.png"))
    overlay = np.asarray(Image.open("overlays/a.png"))
    probabilities = np.load("probabilities/a.npy")
    assert probabilities.shape == (40, 56, 2) and probabilities.dtype == np.float32
    assert 0.2 < (mask > 0).mean() < 0.3
    np.testing.assert_array_equal(255 * probabilities.argmax(-1), mask)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-6)
    gray = image[..., None].astype(float)  # at its own size, whatever the network's is
    np.testing.assert_allclose(overlay, np.where(mask[..., None], (gray + ORANGE) / 2, gray), atol=1)
    np.testing.assert_array_equal(tifffile.imread("overlays/stack.tif"), [overlay] * 5)
    np.testing.assert_allclose(np.load("probabilities/stack.npy"), [probabilities] * 5, atol=1e-6)


def test_overlays_replace_no_input_mask_or_other_file(cli):
    train_on_squares("tile")
    Path("other").mkdir()
    Path("other/a.png").write_text("a user's file")
    for directory, cause in (("new", "the input"), ("predictions", "the mask"), ("other", "--overwrite")):
        assert cause in cli.run_failing("predict", "run", "new", "--overlays", directory)
        assert not Path("predictions").exists()
    assert Path("other/a.png").read_text() == "a user's file"


def test_a_model_without_masks_rejects_overlays(cli, diagnostics):
    np.savez("set.npz", x=np.random.default_rng(0).normal(size=(40, 2)), y=np.arange(40) % 2)
    minidl.train(make_dense_config(2, 2, epochs=1), "run", quiet=True)
    result = cli.invoke("predict", "run", "set.npz", "--overlays", "overlays")
    assert (result.exit_code, result.stdout) == (2, "") and "--overlays" in result.stderr
