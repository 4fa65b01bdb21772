"""The anomaly recipe that starts from DINOv2, and its graph in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import minidl


def test_graph_gives_the_scores_and_decisions_of_predict(cli):
    rng = np.random.default_rng(0)
    images = (128 + 40 * np.sin(np.arange(40)) + rng.normal(0, 5, (14, 40, 40))).astype(np.uint8)
    images = images[..., None].repeat(3, -1)
    images[-2:, 10:18, 10:18] = (255, 0, 0)
    Path("set").mkdir()
    for index, image in enumerate(images[:10]):
        Image.fromarray(image).save(f"set/{index}.png")
    assert "pretrained-backbone" in cli.init_and_train("set", "--task", "anomaly").codes
    assert "model-stores-samples" in cli.run("export", "run", "--out", "model.onnx").codes

    expected = minidl.load("run").predict(images[10:])
    assert expected.scores[2:].min() > 1.5 * expected.scores[:2].max()
    session = onnxruntime.InferenceSession("model.onnx")
    size = minidl.load("run").pipeline.input_shape[:2]  # the graph's own resizing does not round to bytes
    resized = [Image.fromarray(image).resize(size, Image.Resampling.BICUBIC) for image in images[10:]]
    scores, is_anomaly = session.run(["score", "is_anomaly"], {"input": np.array(resized, np.float32)})
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
    np.testing.assert_array_equal(is_anomaly, scores > minidl.load("run").pipeline.first_task.threshold)
    assert is_anomaly[2:].all()
