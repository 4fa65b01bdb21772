import numpy as np
import pytest

from minidl.hub.catalog import load_catalog
from minidl.hub.tensors import convert_tensors

BERT_RULES = load_catalog()["sentence-transformers/all-MiniLM-L6-v2"].tensors


@pytest.mark.parametrize("prefix", ["", "bert.", "module.bert."])
def test_wrapper_prefix_is_removed(prefix):
    tensors = {"classifier.weight": np.zeros(2)}
    for value, projection in enumerate(["query", "key", "value"]):
        tensors[f"{prefix}encoder.layer.0.attention.self.{projection}.bias"] = np.full(2, float(value))
    converted = convert_tensors(tensors, BERT_RULES, {"blocks.0.attention.in_proj_bias": (6,)}, {})
    assert converted.keys() == {"classifier.weight", "blocks.0.attention.in_proj_bias"}
    assert converted["blocks.0.attention.in_proj_bias"].tolist() == [0, 0, 1, 1, 2, 2]


def test_ambiguous_prefix_is_not_guessed():
    tensors = {"student.fc.bias": np.zeros(1), "teacher.fc.bias": np.ones(1)}
    assert "fc.bias" not in convert_tensors(tensors, {}, {"fc.bias": (1,)}, {})
