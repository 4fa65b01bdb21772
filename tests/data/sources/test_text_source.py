"""A text file through init, train, eval and sample."""

import gzip
import json
import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.api import read_config
from minidl.config import dump_yaml, load_config
from minidl.training.data_loading import load_config_data

WORDS = ["north", "east", "south", "west", "café", "über", "hill", "vale"]
LSTM = [{"type": "lstm", "size": 16}]
GPT = [{"type": "position", "deviation": 1}, {"type": "attention", "heads": 2, "causal": True}]

pytestmark = pytest.mark.usefixtures("cli")


def make_text(line_count=400, seed=0):
    """Each word is one of eight, so its entropy is ln 8 nats."""
    rng = np.random.default_rng(seed)
    return "".join(" ".join(rng.choice(WORDS, rng.integers(2, 9))) + "\n" for _ in range(line_count))


def make_config(*hidden_layers, **data_options):
    layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": 2, "length": 16}},
        {"type": "embedding", "size": 16, "deviation": 1},
        *hidden_layers,
        {"name": "next", "type": "fc", "size": 2, "flatten": False},
    ]
    return {
        "layers": layers,
        "optimizer": {"type": "adam", "lr": 0.02},
        "train": {"epochs": 2},
        "data": {"type": "text", "path": "book.txt", **data_options},
    }


def train_on_text(text, *hidden_layers, overrides=()):
    Path("book.txt").write_text(text, "utf-8")
    return minidl.train(make_config(*hidden_layers), "run", overrides, quiet=True)


def test_recipe_learns_the_words_and_generates_them(cli):
    text = make_text()
    Path("book.txt").write_text(text, "utf-8")
    cli.init_and_train("book.txt", overrides=["train.epochs=12"])
    entropy = math.log(8) * len(text.split()) / len(text)
    metrics = cli.evaluate()
    assert entropy < metrics["loss"] < entropy + 0.2
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]), rel=1e-4)
    options = ["--prompt", "hill ", "--length", 300, "--seed", 1, "--temperature", 0.5]
    generated = cli.run("sample", "run", *options).stdout
    assert generated == minidl.load("run").sample("hill ", 300, 0.5, seed=1) + "\n" and len(generated) == 306
    assert np.isin(generated.split(), WORDS).mean() > 0.9
    assert "characters" in cli.run("check", "net.yaml").stdout


@pytest.mark.parametrize("name", ["char_lstm", "char_gpt"])
def test_shipped_configs_take_their_vocabulary_from_the_text(cli, name):
    text = make_text(100)
    Path("book.txt").write_text(text, "utf-8")
    cli.run("train", name, "data.path=book.txt", "train.epochs=1", "--out", "run")
    assert minidl.load("run").pipeline.classes[1:] == sorted(set(text))
    assert len(cli.run("sample", "run", "--length", 150).stdout) == 151


def test_loss_is_in_nats_per_character(cli):
    model = train_on_text(make_text(), *LSTM)
    text = make_text(3, seed=1) + "Z?"
    Path("other.txt").write_text(text, "utf-8")
    tokens = [max("".join(model.pipeline.classes).find(character) + 1, 0) for character in text]
    losses = []
    for start in range(0, len(tokens) - 1, 16):
        window = tokens[start : start + 17]
        logits = model.forward([window[:-1]])[0, : len(window) - 1].astype(float)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[1:]])
    assert cli.evaluate("other.txt")["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("split", ["time", "random"])
def test_no_epoch_trains_on_held_out_text(split):
    distinct_characters = "".join(map(chr, range(0x4E00, 0x4E00 + 1000)))
    Path("book.txt").write_text(distinct_characters, "utf-8")
    data = load_config_data(read_config(make_config(*LSTM, split=split, test=0.1)))
    code_points = np.array([0, *map(ord, data.pipeline.classes[1:])])
    windows = data.train.samples.targets["next"]
    held_out = np.concatenate([windows[data.val.rows, 1:], windows[data.test.rows, 1:]])
    checksums = set()
    for epoch in range(5):
        inputs, targets = data.train.get_batch(np.arange(len(data.train)), epoch)
        is_real = targets["next"] >= 0
        input_codes = code_points[inputs["text"][is_real]]
        target_codes = code_points[targets["next"][is_real]]
        assert np.array_equal(input_codes + 1, target_codes) and not np.isin(target_codes, held_out).any()
        checksums.add(input_codes.sum())
    assert len(checksums) == 5
    assert split == "random" or held_out[held_out > 0].min() > 0x4E00 + 780


@pytest.mark.parametrize("hidden_layers", [LSTM, GPT])
def test_sampling_follows_the_networks_distribution(hidden_layers):
    model = train_on_text(make_text(), *hidden_layers)
    alphabet = model.pipeline.classes
    text = model.sample("west", 12, temperature=0)
    greedy_tokens = model.forward([[alphabet.index(character) for character in text]])[0, 3:15, 1:].argmax(1)
    assert text[4:] == "".join(alphabet[1 + token] for token in greedy_tokens)
    weights = np.exp(model.forward([[alphabet.index(" ")]])[0, 0] / 2)
    sampled_tokens = [alphabet.index(model.sample(" ", 1, 2, seed)[1]) for seed in range(400)]
    expected = np.append(np.float64(0), weights[1:] / weights[1:].sum())
    np.testing.assert_allclose(
        np.bincount(sampled_tokens, minlength=len(alphabet)) / 400, expected, atol=0.07
    )


@pytest.mark.parametrize("hidden_layers", [LSTM, GPT])
def test_each_character_costs_at_most_two_decoding_steps(monkeypatch, hidden_layers):
    model = train_on_text(make_text(50), *hidden_layers)
    stream_class = type(model.network.stream())
    run_step = stream_class.__call__
    calls = []
    monkeypatch.setattr(stream_class, "__call__", lambda *arguments: calls.append(1) or run_step(*arguments))
    model.sample(length=500)
    assert 500 <= len(calls) <= 1000


def test_resumed_ensemble_generates_the_same_text():
    uninterrupted = train_on_text(make_text(100), *LSTM, overrides=["train.folds=2"])
    minidl.train(make_config(*LSTM), "resumed", ["train.folds=2", "train.epochs=1"], quiet=True)
    resumed = minidl.train(resume="resumed", overrides=["train.epochs=2"], quiet=True)
    assert resumed.sample(seed=0, length=40) == uninterrupted.sample(seed=0, length=40)


@pytest.mark.filterwarnings("ignore:Data leakage")
def test_generated_control_characters_are_escaped(cli):
    train_on_text("\x1b[2J\a\tred\u202e\x9b\n" * 200, *LSTM)
    generated = cli.run("sample", "run", "--seed", 0).stdout
    assert "\\x1b" in generated and "\t" in generated and not set(generated) & set("\x1b\a\u202e\x9b")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: unicodedata.normalize("NFD", text).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_any_encoding_gives_the_same_text(encode):
    fingerprints = []
    for contents in (make_text().encode(), encode(make_text())):
        Path("book.txt").write_bytes(contents)
        fingerprints.append(load_config_data(read_config(make_config(*LSTM))).fingerprint)
    assert fingerprints[0] == fingerprints[1]


def detect_source_type(cli, *arguments):
    cli.run("init", *arguments, "--out", "net.yaml", "--overwrite")
    return load_config("net.yaml").data["type"]


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
def test_table_in_a_txt_file_is_a_table(cli, delimiter):
    rows = ["size label", *(f"{row * 7 % 31}.5 {WORDS[row % 2]}" for row in range(60))]
    Path("rows.txt").write_text("\n".join(rows).replace(" ", delimiter))
    assert detect_source_type(cli, "rows.txt") == "table"
    assert detect_source_type(cli, "rows.txt", "--task", "next_token") == "text"


@pytest.mark.parametrize(
    "template", ["The {} wind blew, and the {} slept.", "Verse 1 is of {} and of {}", "{} {}"]
)
def test_regular_lines_of_words_are_text(cli, template):
    pairs = np.random.default_rng(0).choice(WORDS, (100, 2))
    Path("book.txt").write_text("\n".join(template.format(*pair) for pair in pairs), "utf-8")
    assert detect_source_type(cli, "book.txt") == "text"


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_repeated_text_is_reported_as_leakage(cli, repeat_count):
    Path("book.txt").write_text(make_text() * repeat_count, "utf-8")
    codes = cli.run("init", "book.txt", "--out", "net.yaml").codes
    assert ("text-repeated" in codes) == (repeat_count == 2)


@pytest.mark.parametrize(
    "hidden_layers",
    [[LSTM[0] | {"bidirectional": True}], [GPT[0], GPT[1] | {"causal": False}]],
    ids=json.dumps,
)
def test_non_causal_network_is_rejected(hidden_layers):
    with pytest.raises(minidl.UserError, match="causal"):
        train_on_text(make_text(), *hidden_layers)


def test_errors_name_their_cause(cli):
    train_on_text(make_text(50), *LSTM)
    Path("short.txt").write_text("Call me.")
    Path("pooled.yaml").write_text(dump_yaml(make_config(*LSTM, {"type": "global_pool"})))
    cli.run("train", "digits", "train.epochs=1", "--out", "digits")
    for command, expected in [
        ("init short.txt --out net.yaml", "short.txt has 8 characters"),
        ("train pooled.yaml", "each position"),
        ("sample run --prompt Zed", "'Z'"),
        ("sample run --temperature nan", "temperature"),
        ("sample digits", "not trained on a text file"),
        ("predict run book.txt", "minidl sample"),
    ]:
        assert expected in cli.run_failing(*command.split()), command
