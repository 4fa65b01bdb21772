"""ONNX Runtime treats padding as minidl does, even in an empty sequence."""

import numpy as np
import pytest
from support.onnx_layers import run_onnx_layers
from support.sequence_networks import BODIES, HEADS, LENGTHS, build_sequence_network, make_padded_tokens


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("body", BODIES)
def test_padded_batch_matches_onnx_runtime(body, head):
    network = build_sequence_network([*BODIES[body], HEADS[head]], dtype=np.float32)
    tokens = make_padded_tokens([*LENGTHS, 0]).astype(np.int32)
    (expected,) = network.forward({"text": tokens}, training=False).outputs.values()
    np.testing.assert_allclose(run_onnx_layers(network.graph, tokens), expected, atol=1e-4)
