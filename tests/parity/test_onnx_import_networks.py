"""Whole networks from PyTorch's exporters, the `onnx` package and minidl's own export."""

import numpy as np
import pytest
import torch
from support.onnx_import import assert_close, assert_same_function, import_file, run_graph
from torch import nn

import minidl
from benchmarks.classic_networks import write_classic_network
from minidl.config import load_config
from minidl.config.loading import list_shipped_configs
from minidl.network import build_graph

pytestmark = pytest.mark.filterwarnings("ignore")
MAX_PARAMETER_COUNT = 3_000_000  # the benchmark covers the larger shipped configs


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def make_mobilenet():
    gate = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Hardsigmoid()
    )
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.Hardswish(),
        Function(lambda x, conv: x + conv(x), nn.Conv2d(8, 8, 3, padding=1, groups=8)),
        Function(lambda x, gate: x * gate(x), gate),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )


def make_convnext():
    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    block = Function(lambda x, mlp: x + mlp(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), mlp)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), block, nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(128, 5))


def make_vit():
    def run(x, patches, token, position, encoder, head):
        x = torch.cat([token.weight.expand(x.shape[0], 1, 8), patches(x).flatten(2).transpose(1, 2)], 1)
        return head(encoder(x + position.weight)[:, 0])

    encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)
    return Function(
        run, nn.Conv2d(3, 8, 8, 8), nn.Embedding(1, 8), nn.Embedding(5, 8), encoder, nn.Linear(8, 5)
    )


NETWORKS = {
    make_mobilenet: "conv+hard_swish conv addto global_pool fc+silu fc+hard_sigmoid multiply global_pool fc",
    make_convnext: "conv layer_norm fc+gelu fc addto group_norm fc",
    make_vit: "conv class_token position layer_norm attention addto layer_norm fc+gelu fc addto "
    "slice reshape fc",
}


def export_network(path, network, *inputs, **options):
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    torch.onnx.export(network.eval(), inputs, path, verbose=False, **{"dynamo": False, **options})
    return path


@pytest.mark.parametrize(
    ("make_network", "options", "batch_size"),
    [
        *((make_network, {"opset_version": 14}, 1) for make_network in NETWORKS),
        *((make_network, {}, 2) for make_network in NETWORKS),
        (make_vit, {"dynamo": True}, 2),
    ],
)
def test_pytorch_export_becomes_its_layers_and_trains(tmp_path, make_network, options, batch_size):
    torch.manual_seed(0)
    shape = (batch_size, 3, 16, 16)
    path = export_network(tmp_path / "m.onnx", make_network(), torch.zeros(shape), **options)
    model, types = import_file(path)
    assert types == NETWORKS[make_network].split()
    assert_same_function(model, path, shape)

    x = np.random.default_rng(0).standard_normal((5, 16, 16, 3), np.float32)
    losses = [model.train_batch(x, np.arange(5)) for _ in range(10)]
    assert losses[-1] < losses[0]
    minidl.export_onnx(model, tmp_path / "again.onnx")
    assert_close(run_graph(tmp_path / "again.onnx", x)[-1], model.forward(x))


@pytest.mark.parametrize("module", [nn.LSTM, nn.GRU])
def test_recurrent_layers(tmp_path, module):
    def run(x, recurrent):
        return recurrent(x)[0].mean(1)

    network = Function(run, module(5, 6, 2, batch_first=True, bidirectional=True))
    path = export_network(tmp_path / "m.onnx", network, torch.zeros(2, 7, 5))
    model, types = import_file(path)
    assert types == [module.__name__.lower()] * 2 + ["global_pool"]
    assert_same_function(model, path, (2, 7, 5), is_channels_first=False)


def test_attention_mask_becomes_padding(tmp_path, diagnostics):
    def run(tokens, mask, embedding, attention):
        x = embedding(tokens)
        x = attention(x, x, x, key_padding_mask=mask == 0)[0]
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    network = Function(run, nn.Embedding(20, 8), nn.MultiheadAttention(8, 2, batch_first=True))
    tokens = np.array([[5, 6, 7, 8, 9], [3, 19, 0, 0, 0]])
    mask = (tokens > 0).astype(np.int64)
    names = ["input_ids", "attention_mask"]
    path = export_network(
        tmp_path / "m.onnx", network, torch.tensor(tokens), torch.tensor(mask), input_names=names
    )
    model, types = import_file(path)
    assert types == ["embedding", "attention", "global_pool"]
    assert_close(model.forward(np.where(mask, tokens, -1)), run_graph(path, tokens, mask)[0])
    assert {entry.code for entry in diagnostics} == {"import-input-fixed"}


def test_padding_token_inside_the_graph_is_reported(tmp_path, diagnostics):
    network = Function(lambda ids, table: (table(ids) * (ids != 0)[..., None]).mean(1), nn.Embedding(20, 8))
    import_file(export_network(tmp_path / "m.onnx", network, torch.ones(1, 6, dtype=torch.long)))
    assert "import-special-tokens" in {entry.code for entry in diagnostics}


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_classic_network(tmp_path, name):
    write_classic_network(name, tmp_path / "m.onnx")
    model, _ = import_file(tmp_path / "m.onnx")
    assert_same_function(model, tmp_path / "m.onnx", (1, 3, 224, 224))


def list_small_configs():
    graphs = {name: build_graph(load_config(name)) for name in list_shipped_configs()}
    return [
        name
        for name, graph in graphs.items()
        if sum(n.parameter_count for n in graph.nodes) < MAX_PARAMETER_COUNT
    ]


@pytest.mark.parametrize("name", list_small_configs())
def test_shipped_config_survives_export_and_import(tmp_path, name, diagnostics):
    original = minidl.build(name)
    minidl.export_onnx(original, tmp_path / "m.onnx")
    model, _ = import_file(tmp_path / "m.onnx")
    ((_, node),) = original.graph.inputs.items()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, *node.shape), np.float32)
    if node.tensor_spec.vocabulary:
        x = rng.integers(node.tensor_spec.vocabulary, size=x.shape)
        x[1, 5:] = -1
    expected = original.run_nodes(
        x, {key: original.graph.outputs[key] for key in original.pipeline.tasks}
    ).values()
    for actual, values in zip(model.run_nodes(x, model.graph.outputs).values(), expected, strict=True):
        assert_close(actual, values)
    assert not [entry for entry in diagnostics if entry.code.startswith("import-")]
