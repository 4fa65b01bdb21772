"""Whole networks, through `Model`."""

import concurrent.futures
import multiprocessing
import tracemalloc

import numpy as np
import pytest

import minidl
from minidl import kernels
from minidl.config import load_config
from minidl.kernels.memory import Arena
from minidl.network.network import MAX_CACHED_PLANS

CONV = {"type": "conv", "num_filters": 20, "filter_size": 3, "padding": 1}
LAYERS = [
    {"type": "data", "image_conf": {"channels": 3, "img_size": 18, "img_size_y": 14}},
    {**CONV, "name": "stem", "act": "relu"},
    {"type": "pool", "name": "pooled", "size": 3, "stride": 2},
    {**CONV, "name": "inner"},
    {"type": "batch_norm", "name": "norm", "act": "relu"},
    {**CONV, "groups": 20, "bias": False},
    {"type": "batch_norm", "name": "branch"},
    {"type": "addto", "inputs": ["branch", "pooled"], "act": "relu"},
    {"type": "fc", "name": "head", "size": 4},
]


def build_model(changes=None, optimizer=None, **options):
    layers = [{**layer, **(changes or {}).get(layer.get("name"), {})} for layer in LAYERS]
    optimizer = optimizer or {"type": "sgd", "lr": 0.01, "momentum": 0.9}
    return minidl.Model(load_config({"layers": layers, "optimizer": optimizer}), **options)


def make_batch(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((size, 14, 18, 3), np.float32), rng.integers(4, size=size)


def count_stages(model):
    return len(model.network.get_subgraph().create_stages())


def assert_same_state(first, second, atol=0):
    for name, array in first.items():
        np.testing.assert_allclose(second[name], array, err_msg=name, rtol=1e-7 if atol else 0, atol=atol)


def test_fusion_changes_only_the_rounding(variant):
    fused = build_model(dtype=variant)
    unfused = build_model(dtype=variant, fuse=False)
    assert count_stages(fused) == 5 < count_stages(unfused)
    tolerance = 1e-4 if variant == np.float32 else 1e-11
    for seed, size in enumerate([6, 1, 6, 11]):
        x, y = make_batch(size, seed)
        assert fused.train_batch(x, y) == pytest.approx(unfused.train_batch(x, y), abs=tolerance)
        np.testing.assert_allclose(fused.forward(x), unfused.forward(x), atol=tolerance)
    assert_same_state(fused.state_dict(), unfused.state_dict(), atol=tolerance)


def test_inference_uses_updated_weights():
    model = build_model()
    other = build_model(seed=1)
    x, y = make_batch(3)
    first = model.forward(x)
    model.train_batch(x, y)
    assert not np.allclose(model.forward(x), first)
    model.load_state_dict(other.state_dict())
    np.testing.assert_array_equal(model.forward(x), other.forward(x))


def test_inference_is_independent_of_the_batch():
    model = build_model()
    x, _ = make_batch(900)
    expected = model.forward(x)
    for size in range(MAX_CACHED_PLANS + 2):
        np.testing.assert_allclose(model.forward(x[-size:][:size]), expected[-size:][:size], atol=1e-5)


def test_training_step_allocates_nothing():
    model = build_model()
    x, y = make_batch(64)
    model.train_batch(x, y)
    tracemalloc.start()
    model.train_batch(x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096


def test_frozen_layers_are_not_updated_and_skip_the_backward_pass():
    frozen = {name: {"frozen": True} for name in ("stem", "inner", "norm")}
    model = build_model(frozen, {"type": "adamw", "weight_decay": 0.5})
    before = model.state_dict()
    model.train_batch(*make_batch(5))
    for name, array in model.state_dict().items():
        assert np.array_equal(array, before[name]) == (name.split(".")[0] in frozen), name
    backward = [timer.name for timer in model.get_timers() if timer.phase == "backward"]
    assert backward == ["head", "conv_1+branch+addto_1+relu"]


def test_lr_scale_scales_the_update():
    default = build_model()
    slow = build_model({"head": {"lr_scale": 0.25}})
    initial_state = default.state_dict()
    for model in (default, slow):
        model.train_batch(*make_batch(5))
    for name, scale in (("head.weight", 0.25), ("stem.weight", 1)):
        expected = scale * (default.state_dict()[name] - initial_state[name])
        np.testing.assert_allclose(slow.state_dict()[name] - initial_state[name], expected, atol=1e-7)


def test_nan_reaches_the_loss_but_not_the_weights():
    model = build_model()
    x, y = make_batch(4)
    before = model.state_dict()
    x[2, 5, 5, 0] = np.nan
    assert np.isnan(model.train_batch(x, y))
    assert_same_state(before, model.state_dict())


def test_inspection_shows_fused_values_and_has_no_side_effects():
    inspected = build_model()
    untouched = build_model()
    x, y = make_batch(4)
    arrays = {}
    inspected.inspect_batch(
        x, y, lambda node, tensor_kind, array: arrays.update({(node.name, tensor_kind): array.copy()})
    )
    np.testing.assert_array_equal(
        arrays["norm.relu", "activation"], np.maximum(arrays["norm", "activation"], 0)
    )
    assert not arrays["norm", "gradient"][arrays["norm", "activation"] < 0].any()
    for model in (inspected, untouched):
        model.train_batch(x, y)
    assert_same_state(inspected.state_dict(), untouched.state_dict())


def test_mismatched_weights_are_listed_and_none_is_loaded():
    model = build_model()
    before = model.state_dict()
    state = build_model(seed=1).state_dict()
    state["tail.weight"] = state.pop("head.weight")
    state["stem.bias"] = np.zeros(3)
    with pytest.raises(minidl.UserError, match=r"(?s)missing: head.weight.*stem.bias.*\(20,\).*unused: tail"):
        model.load_state_dict(state)
    assert_same_state(before, model.state_dict())


def test_invalid_inputs_are_rejected():
    with pytest.raises(minidl.UserError, match=r"\(N, 14, 18, 3\).*channels come last"):
        build_model().forward(np.zeros((2, 3, 14, 18)))
    with pytest.raises(minidl.UserError, match="no samples"):
        build_model().train_batch(*make_batch(0))


def test_model_is_thread_safe():
    model = build_model()
    inputs = [make_batch(size, size)[0] for size in (3, 3, 40, 7)] * 20
    expected = [model.forward(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for actual, expected_output in zip(pool.map(model.forward, inputs), expected, strict=True):
            np.testing.assert_array_equal(actual, expected_output)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_fork_after_training_does_not_deadlock():
    with kernels.override_settings(threads=2):
        model = build_model()
        data = make_batch(64)
        model.train_batch(*data)
        child = multiprocessing.get_context("fork").Process(target=model.train_batch, args=data, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_arena_reuses_only_released_memory():
    arena = Arena()
    first = arena.allocate((100,), np.float32)
    view = first[10:].reshape(9, 10)
    address = first.ctypes.data
    del first
    assert not np.shares_memory(arena.allocate((100,), np.float32), view)
    del view
    assert arena.allocate((50,), np.float64).ctypes.data == address


def test_unknown_instruction_set_is_rejected():
    with pytest.raises(minidl.UserError, match="can run only"), kernels.override_settings("avx1024"):
        pass
