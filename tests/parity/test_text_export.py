"""Exported text models, fed the tokens that their metadata prescribes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from support.small_data import write_table
from tokenizers import Tokenizer

import minidl

WORDS = ["north", "East", "south,", "west!", "café"]


def train_and_export(cli, *init_arguments):
    """Return the ONNX metadata's tokenization step, and a function from token ids to the first output."""
    cli.init_and_train(*init_arguments, overrides=["train.epochs=1"])
    cli.run("export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    client_steps = json.loads(session.get_modelmeta().custom_metadata_map["outside_steps"])
    (graph_input,) = session.get_inputs()

    def run_graph(token_ids):
        padding = [-1] * (graph_input.shape[1] - len(token_ids))
        return session.run(None, {graph_input.name: np.array([token_ids + padding], np.int32)})[0]

    return client_steps["tokenize"], run_graph


def test_sentence_model_matches_predict(cli):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 7)) for _ in range(40)]
    write_table("train.csv", text=texts, label=["a", "b"] * 20)
    step, run_graph = train_and_export(cli, "train.csv", "--pretrained", "none")
    for text in ("West,\n of  Zürich", "north " * 100, "", texts[0]):
        token_ids = Tokenizer.from_str(step["tokenizer"]).encode(" ".join(text.split())).ids
        expected = minidl.load("run").predict([text]).probabilities
        np.testing.assert_allclose(run_graph(token_ids), expected, atol=1e-5)


def test_truncated_branch_beside_a_bag_of_ngrams_matches_forward(cli):
    tokens = np.random.default_rng(0).integers(300, size=(40, 12))
    tokens[::2, 3:] = -1
    np.savez("set.npz", x=tokens, y=np.arange(40) % 2)
    layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": 300, "length": 12}},
        {"type": "truncate", "length": 5},
        {"type": "embedding", "size": 4},
        {"name": "mean", "type": "global_pool", "pool_type": "avg"},
        {"name": "bag", "type": "ngram_bag", "size": 3, "ngrams": 3, "buckets": 128, "inputs": ["text"]},
        {"type": "concat", "inputs": ["mean", "bag"]},
        {"type": "fc", "size": 2, "act": "softmax"},
    ]
    config = {
        "layers": layers,
        "data": {"type": "arrays", "path": "set.npz"},
        "optimizer": {"type": "adam", "lr": 0.1},
    }
    Path("net.yaml").write_text(json.dumps(config | {"loss": "cross_entropy"}))
    cli.run("gradcheck", "net.yaml")
    cli.run("train", "net.yaml", "train.epochs=2", "--out", "run")
    cli.run("export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    actual = session.run(None, {session.get_inputs()[0].name: tokens.astype(np.int32)})[0]
    np.testing.assert_allclose(actual, minidl.load("run").forward(tokens), atol=1e-5)


def test_character_model_matches_greedy_decoding(cli):
    Path("book.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS, 300)), "utf-8")
    step, run_graph = train_and_export(cli, "book.txt")
    probabilities = run_graph([step["alphabet"].index(character) for character in "café"])[0, 3]
    assert minidl.load("run").sample("café", 1, temperature=0)[-1] == step["alphabet"][probabilities.argmax()]
