"""The exported graph tiles and stitches an image of any size as `predict` does."""

import numpy as np
import onnxruntime
import pytest
from support.image_pairs import add_noise, draw_image, halve_size, remove_color, write_image_pairs

import minidl


@pytest.mark.parametrize("degrade", [add_noise, halve_size, remove_color])
def test_the_graph_returns_the_images_of_predict(cli, degrade):
    write_image_pairs(".", [(32, 48)] * 8, degrade)
    cli.init_and_train("input", "--target", "target", overrides=["train.epochs=3"])
    cli.run("export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    model = minidl.load("run")
    rng = np.random.default_rng(1)
    for size in [(70, 102), (2, 6), (32, 48)]:
        images = [degrade(rng, draw_image(rng, *size)) for _ in range(2)]
        batch = np.array([np.atleast_3d(image) for image in images], np.float32)
        (values,) = session.run(["values"], {"input": batch})
        np.testing.assert_allclose(values, model.predict(images, force=True).predictions, atol=0.51)
