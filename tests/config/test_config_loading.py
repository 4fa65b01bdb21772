import json
import random
from pathlib import Path

import pytest

from minidl.api import read_config
from minidl.config import dump_yaml, load_config
from minidl.config.loading import list_shipped_configs
from minidl.errors import ConfigError, UserError

CONFIG_TEXT = """\
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 8}}
  - {name: conv1, type: conv, num_filters: 4, filter_size: 3}
  - {type: fc, size: 10}
loss: cross_entropy
optimizer: {type: adam, lr: 1e-3}
"""


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_config(text, encoding="utf-8"):
        Path("net.yaml").write_bytes(text.encode(encoding))
        return "net.yaml"

    return write_config


def get_errors(*arguments):
    with pytest.raises(ConfigError) as error_info:
        read_config(*arguments)
    return error_info.value.messages


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_encodings_and_line_endings_give_the_same_config(write_config, encoding, newline):
    original = read_config(write_config(CONFIG_TEXT)).to_dict()
    assert (
        read_config(write_config(("# café\n" + CONFIG_TEXT).replace("\n", newline), encoding)).to_dict()
        == original
    )


def test_json_is_a_valid_config(write_config):
    original = read_config(write_config(CONFIG_TEXT)).to_dict()
    assert read_config(write_config(json.dumps(original))).to_dict() == original


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("- a", "a config is a mapping"),
        ("loss: mse", "needs `layers`"),
        (CONFIG_TEXT + "train:\n\tepochs: 3\n", "net.yaml:8: not valid YAML.*tab"),
        (CONFIG_TEXT + "data:\xa0digits\n", "net.yaml:7: .*no-break space"),
        (CONFIG_TEXT.replace("size: 10}", "size: 10"), "not valid YAML.*line 4"),
        (CONFIG_TEXT + "---\na: 1", "second document"),
        (CONFIG_TEXT + "data: !!python/object/apply:os.getcwd []", "net.yaml:7: tags"),
        (CONFIG_TEXT + "data: &a [*a]", "anchor"),
        (CONFIG_TEXT + "train: {epochs: true}", "epochs must be an integer >= 1, not true"),
        (CONFIG_TEXT + "train: {device: cuda}", "'cuda' is not available"),
        (
            CONFIG_TEXT + "train: {schedule: cosin}",
            "net.yaml:7: unknown schedule type 'cosin'; did you mean 'cosine'",
        ),
        (
            CONFIG_TEXT + "monitor: {layers: [conv2]}",
            "net.yaml:7: monitor: there is no layer 'conv2'.*'conv1'",
        ),
        (CONFIG_TEXT.replace("1e-3", ".nan"), "lr must be a number"),
        (CONFIG_TEXT + "#" * 1_000_000, "at most 1,000,000 bytes"),
        ("[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("[" * 100_000, "net.yaml:1: .*nest"),
        (
            "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
            "100,000 values",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_invalid_config_is_reported_with_its_cause(write_config, text, message):
    with pytest.raises(ConfigError, match=message):
        read_config(write_config(text))


def test_legacy_encoding_is_reported(write_config):
    assert "save the file as UTF-8" in get_errors(write_config(CONFIG_TEXT + "# café\n", "cp1252"))[0]


def test_all_errors_are_reported_with_line_layer_and_suggestion(write_config):
    text = CONFIG_TEXT.replace("filter_size: 3", "filter_size: 3, strid: 2").replace("type: fc", "type: fcc")
    text = text.replace("lr: 1e-3", "lr: 1e-3, momentum: 0.9,\n  lr: 2") + "train:\n  epoch: 3\nmonitr: {}\n"
    messages = "\n".join(get_errors(write_config(text)))
    assert "net.yaml:3: layer 'conv1' (conv): unknown option 'strid'; did you mean 'stride'?" in messages
    assert "net.yaml:4: layer 'fcc_1': unknown layer type 'fcc'; did you mean 'fc'?" in messages
    assert "net.yaml:6: optimizer (adam): unknown option 'momentum'" in messages
    assert "net.yaml:7: 'lr' is given twice; it is also at net.yaml:6" in messages
    assert "net.yaml:9: train: unknown option 'epoch'; did you mean 'epochs'?" in messages
    assert "net.yaml:10: unknown option 'monitr'; did you mean 'monitor'?" in messages


def test_overrides_are_applied(write_config):
    overrides = "optimizer.lr=3e-4 train.epochs=3 loss.label_smoothing=0.1 layers.conv1.filter_size=[1,3]"
    config = read_config(
        write_config(CONFIG_TEXT), [*overrides.split(), "layers.fc_1.size=2", "monitor.layers=[conv1]"]
    )
    assert (config.optimizer["lr"], config.train.epochs, config.monitor.layers) == (3e-4, 3, ["conv1"])
    assert config.loss == {"type": "cross_entropy", "label_smoothing": 0.1}
    assert (config.layers[1]["filter_size"], config.layers[2]["size"]) == ([1, 3], 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs", "write KEY=VALUE"),
        ("train.epoch=1", "setting train.epoch: train: unknown option 'epoch'; did you mean 'epochs'?"),
        ("layers.conv.stride=2", "did you mean 'conv1'?"),
        ("layers.conv1.stride=0", "setting layers.conv1.stride: layer 'conv1' (conv): stride must be"),
        ("optimizer.lr.x=1", "has no options"),
    ],
)
def test_invalid_override_is_reported(write_config, override, message):
    assert message in get_errors(write_config(CONFIG_TEXT), [override])[0]


def test_paths_are_relative_to_the_config_or_to_the_working_directory_in_an_override(
    write_config, tmp_path, monkeypatch
):
    write_config(CONFIG_TEXT + "data: {type: idx, path: files}")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir("below")
    assert read_config("../net.yaml").to_dict()["data"]["path"] == str(tmp_path / "files")
    assert read_config("../net.yaml", ["data.path=1.10"]).data["path"] == str(tmp_path / "below" / "1.10")


def test_source_dict_is_not_modified():
    source = {"layers": [{"type": "data", "size": 2}]}
    assert load_config(source, ["layers.data_1.size=3"]).layers == [
        {"name": "data_1", "type": "data", "size": 3}
    ]
    assert source == {"layers": [{"type": "data", "size": 2}]}


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_round_trips(write_config, name):
    resolved = read_config(name).to_dict()
    assert read_config(write_config(dump_yaml(resolved))).to_dict() == resolved


@pytest.mark.parametrize("name", ["digits", "resnet20"])
def test_fuzzed_configs_raise_only_user_errors(write_config, name):
    rng = random.Random(0)
    original = list_shipped_configs()[name].read_text()
    fragments = [
        *"[]{}:,-&*!|>'\"#\t\n\0$",
        "0",
        "-1",
        "null",
        "[]",
        "{}",
        "[[1]]",
        "{a: 1}",
        "1e400",
        "true",
        "9" * 30,
    ]
    rejected_count = 0
    for _ in range(400):
        words = original.replace(",", " , ").replace("}", " }").split(" ")
        for _ in range(rng.randint(1, 2)):
            value_indices = [index + 1 for index, word in enumerate(words[:-1]) if word.endswith(":")]
            target = rng.choice(value_indices) if rng.random() < 0.8 else rng.randrange(len(words))
            words[target] = rng.choice(fragments if rng.random() < 0.7 else words)
        try:
            read_config(write_config(" ".join(words)))
        except UserError as error:
            assert "net.yaml" in str(error)
            rejected_count += 1
    assert 200 < rejected_count < 400
