import json

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file
from support.small_runs import create_small_config, train_small_run

import minidl
from minidl.api.pretrained import load_pretrained
from minidl.errors import UserError


@pytest.fixture
def weights():
    return {
        name: value + 0.5 for name, value in minidl.build(create_small_config(), seed=7).state_dict().items()
    }


def save_weights(tensors, directory):
    save_file(tensors, directory / "model.safetensors")
    return str(directory / "model.safetensors")


def assert_has_weights(model, tensors):
    state = model.state_dict()
    for name, value in tensors.items():
        np.testing.assert_array_equal(state[name], value)


def test_path_is_relative_to_the_config(weights, tmp_path):
    save_weights(weights, tmp_path)
    for source in ("model.safetensors", "."):
        (tmp_path / "net.yaml").write_text(yaml.safe_dump(create_small_config(pretrained=source)))
        assert_has_weights(minidl.build(tmp_path / "net.yaml"), weights)


def test_source_can_be_an_override(weights, tmp_path):
    with pytest.raises(UserError, match="name the safetensors file"):
        minidl.build(create_small_config(), overrides=[f"pretrained={tmp_path}"])
    assert_has_weights(
        minidl.build(create_small_config(), overrides=[f"pretrained={save_weights(weights, tmp_path)}"]),
        weights,
    )


def test_new_head_is_not_loaded_and_tensors_are_listed(weights, tmp_path):
    backbone_weights = {
        name: value.astype(np.float16) for name, value in weights.items() if not name.startswith("scores")
    }
    other_tensors = {
        "scores.bias": np.ones(1000),
        "extra.weight": np.ones(2),
        "norm.num_batches_tracked": np.array(5),
    }
    model = minidl.build(
        create_small_config(
            pretrained={"source": save_weights(backbone_weights | other_tensors, tmp_path), "new": ["scores"]}
        )
    )
    assert_has_weights(model, minidl.build(create_small_config()).state_dict() | backbone_weights)
    loaded, new, unused = load_pretrained(model, model.config.pretrained).splitlines()
    assert loaded.startswith("Loaded 6 tensors")
    assert loaded.endswith("conv, norm")
    assert (new, unused) == ("New: scores.weight, scores.bias", "Unused: extra.weight, scores.bias")


def test_renamed_layer_lists_missing_and_unused_tensors(weights, tmp_path):
    source = save_weights({name.replace("conv", "stem"): value for name, value in weights.items()}, tmp_path)
    with pytest.raises(UserError, match=r"missing: conv.weight, conv.bias\n  unused: stem.bias, stem.weight"):
        minidl.build(create_small_config(pretrained=source))


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (np.ones(9), r"\(9,\) in the source, expected \(10,\)"),
        (np.full(10, np.nan), "not finite"),
        (np.ones(10, np.int8), "floats"),
    ],
)
def test_invalid_tensor_is_rejected(weights, tmp_path, bias, message):
    with pytest.raises(UserError, match=message):
        minidl.build(create_small_config(pretrained=save_weights(weights | {"scores.bias": bias}, tmp_path)))


def test_misspelled_new_layer_gets_a_suggestion(weights, tmp_path):
    with pytest.raises(UserError, match="did you mean 'scores'"):
        minidl.build(
            create_small_config(pretrained={"source": save_weights(weights, tmp_path), "new": ["score"]})
        )


def make_header(**tensor):
    text = json.dumps({"x": {"shape": [1], **tensor}}).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"PK\x03\x04 as torch.save writes",
        make_header(dtype="F32", data_offsets=[0, 4]),
        make_header(dtype="F8_E4M3", data_offsets=[0, 1]) + b"\0",
    ],
)
def test_unreadable_file_is_named(tmp_path, contents):
    (tmp_path / "weights").write_bytes(contents)
    with pytest.raises(UserError, match=r"cannot read .*weights"):
        minidl.build(create_small_config(pretrained=str(tmp_path / "weights")))


def test_frozen_weights_are_kept_and_the_run_does_not_need_their_file(weights, tmp_path):
    overrides = [
        "layers.conv.frozen=true",
        "layers.norm.frozen=true",
        "optimizer.weight_decay=0.1",
        "train.epochs=1",
    ]
    train_small_run(tmp_path / "run", *overrides, pretrained=save_weights(weights, tmp_path))
    (tmp_path / "model.safetensors").unlink()
    model = minidl.load(tmp_path / "run")
    assert_has_weights(
        model, {name: value for name, value in weights.items() if not name.startswith("scores")}
    )
    assert (model.state_dict()["scores.bias"] != weights["scores.bias"]).all()


def test_bfloat16_is_widened(weights, tmp_path):
    rounded = {name: value.view(np.uint32) >> 16 for name, value in weights.items()}
    source = save_weights({name: bits.astype(np.uint16) for name, bits in rounded.items()}, tmp_path)
    path = tmp_path / "model.safetensors"
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    text = raw[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
    for name, value in minidl.build(create_small_config(pretrained=source)).state_dict().items():
        np.testing.assert_allclose(value, weights[name], rtol=2**-7)


def test_checkpoint_of_a_wrapper_module_loads(weights, tmp_path):
    source = save_weights({f"module.{name}": value for name, value in weights.items()}, tmp_path)
    assert_has_weights(minidl.build(create_small_config(pretrained=source)), weights)
