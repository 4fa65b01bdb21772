"""The CTC loss against PyTorch's, and an exported transcription model in ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import minidl
from minidl.training.losses import LOSSES


@pytest.mark.parametrize("seed", range(20))
def test_loss_and_gradient_match_pytorch(variant, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 9, 40, 300]))
    class_count = int(rng.choice([2, 3, 8, 37]))
    blank = int(rng.integers(class_count))
    logits = (rng.choice([1, 20]) * rng.standard_normal((5, length, class_count))).astype(variant)
    lengths = rng.integers(1, length + 1, 5, np.int32) if seed % 2 else np.full(5, length, np.int32)
    label_counts = rng.integers((lengths + 1) // 2 + 1)
    labels = rng.choice(np.delete(np.arange(class_count), blank), (5, length))
    labels[np.arange(length) >= label_counts[:, None]] = -1

    tensor = torch.tensor(logits).double().requires_grad_()
    arguments = map(torch.tensor, (labels.clip(0), lengths, label_counts))
    expected = functional.ctc_loss(tensor.log_softmax(2).transpose(0, 1), *arguments, blank=blank)
    expected.backward()

    loss = LOSSES.create({"type": "ctc", "blank": blank})
    loss.setup(logits.shape[1:], variant)
    gradient = np.full_like(logits, np.nan)
    total, weight = loss.compute(
        logits, loss.prepare_targets(labels, 5), gradient, lengths if seed % 2 else None
    )
    is_single = logits.dtype == np.float32
    assert total / weight == pytest.approx(expected.item(), rel=1e-5 if is_single else 1e-12, abs=1e-6)
    np.testing.assert_allclose(gradient, tensor.grad, atol=1e-4 if is_single else 1e-11)


def test_exported_model_gives_the_probabilities_and_the_alphabet(tmp_path):
    model = minidl.train("crnn", tmp_path / "run", ["train.max_steps=3", "layers.logits.size=3"])
    minidl.export_onnx(model, tmp_path / "crnn.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "crnn.onnx")
    x = np.random.default_rng(0).integers(17, size=(3, 8, 64, 1)).astype(np.float32)
    probabilities = session.run(["probabilities"], {"input": x})[0]
    np.testing.assert_allclose(probabilities, model.predict(x).probabilities, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["", *"0123456789"]
