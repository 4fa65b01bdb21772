import csv
import json
import string
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.small_data import write_table
from support.texts import make_reviews
from tokenizers import Tokenizer, models, pre_tokenizers

import minidl
from minidl import hub
from minidl.autoconfig import text as text_profile
from minidl.data.encoders.sentences import SentenceEncoder
from minidl.data.encoders.tokenizers import train_tokenizer

ONE_EPOCH = ["train.folds=1", "train.epochs=1"]


def write_reviews(path, count, seed=0):
    texts, labels = make_reviews(count, seed)
    write_table(path, review=texts, label=labels)
    return texts, labels


def read_splits_by_line():
    with open("run/splits.csv") as file:
        return {int(row["sample"].rpartition(":")[2]): row["split"] for row in csv.DictReader(file)}


def test_recipe_from_scratch(cli):
    write_reviews("train.csv", 200)
    texts, _ = write_reviews("new.csv", 60, seed=1)
    assert "hub-unreachable" in cli.init_and_train("train.csv").codes
    Path("train.csv").unlink()
    assert cli.evaluate("new.csv")["accuracy"] > 0.95
    predictions = [row["prediction"] for row in cli.predict("new.csv")]
    model = minidl.load("run")
    assert model.predict(texts).predictions.tolist() == predictions
    assert model.predict([text.upper() for text in texts]).predictions.tolist() == predictions
    assert np.isfinite(model.predict(["", "\U0001f600 \ud800"]).probabilities).all()


def test_text_that_looks_like_a_path_is_predicted_alone_as_in_a_batch(cli):
    write_reviews("train.csv", 40)
    cli.init_and_train("train.csv", "--pretrained", "none", overrides=ONE_EPOCH)
    model = minidl.load("run")
    texts = ["Amazon.com", "and/or", "a late parcel", "train.csv", "./"]
    alone = [model.predict([text]).probabilities[0] for text in texts[:3]]
    np.testing.assert_allclose(alone, model.predict(texts).probabilities[:3], atol=1e-6)
    assert "new.cvs does not exist" in cli.run_failing("predict", "run", "new.cvs")
    with pytest.raises(minidl.UserError, match=r"new\.cvs does not exist"):
        model.predict(Path("new.cvs"))


@pytest.mark.parametrize(("data", "valid_path"), [("train.csv", "train.csv"), ("set", "set/0/0.txt")])
def test_a_file_of_another_type_is_rejected_by_name(cli, data, valid_path):
    texts, _ = write_reviews("train.csv", 40)
    for index, text in enumerate(texts):
        Path(f"set/{index % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"set/{index % 2}/{index}.txt").write_text(text)
    Path("a.png").write_bytes(b"\x89PNG")
    cli.init_and_train(data, "--pretrained", "none", overrides=ONE_EPOCH)
    assert cli.predict(valid_path)
    for paths in (["a.png"], [valid_path, "a.png"]):
        assert "a.png" in cli.run_failing("predict", "run", *paths)
    assert minidl.load("run").predict("a.png").probabilities.shape[0] == 1  # in Python, a string is a text


def test_recipe_with_a_pretrained_backbone(cli):
    """The backbone's weights are random here, so the signal must come from the bag of n-grams."""
    texts, labels = write_reviews("train.csv", 150)
    write_reviews("new.csv", 40, seed=1)
    tokenizer = train_tokenizer(texts, 400)
    token_conf = json.dumps({"vocabulary": tokenizer.get_vocab_size(), "length": 256})
    backbone = minidl.build("minilm", overrides=["pretrained=null", f"layers.text.token_conf={token_conf}"])
    Path("model").mkdir()
    save_file(backbone.state_dict(), "model/model.safetensors")
    tokenizer.save("model/tokenizer.json")
    Path("model/config.json").write_text('{"model_type": "bert"}')
    cli.init_and_train("train.csv", "--pretrained", "model", overrides=["precision=float32"])
    write_table("both.csv", review=texts, reply=texts[::-1], paid=np.arange(150) % 7, label=labels)
    cli.run("init", "both.csv", "--pretrained", "model", "--out", "both.yaml")
    minidl.build("both.yaml")
    Path("model").rename("moved")
    assert cli.evaluate("new.csv")["accuracy"] > 0.9
    features = minidl.load("run").predict(texts[:1], layer="features").predictions
    np.testing.assert_allclose(features, backbone.forward([tokenizer.encode(texts[0]).ids]), atol=1e-5)


def test_pretrained_none_never_queries_the_hub(cli, monkeypatch):
    monkeypatch.delattr(hub, "get_download_size")
    monkeypatch.delattr(hub, "load_backbone")
    write_reviews("train.csv", 40)
    result = cli.init_and_train("train.csv", "--pretrained", "none", overrides=ONE_EPOCH)
    assert "trained-from-scratch" in result.codes


def test_text_beside_other_columns(cli):
    for name, count in (("train.csv", 400), ("new.csv", 80)):
        texts, sentiments = make_reviews(count, count)
        paid = np.random.default_rng(count).choice([-1, 1], count) * np.linspace(1, 2, count)
        labels = [f"{sentiment} {amount > 0}" for sentiment, amount in zip(sentiments, paid, strict=True)]
        write_table(name, review=texts, paid=paid, label=labels)
    cli.init_and_train("train.csv", overrides=["train.folds=1"])
    assert cli.evaluate("new.csv")["accuracy"] > 0.9 and len(cli.predict("new.csv")) == 80
    with pytest.raises(minidl.UserError, match=r"table.*'paid'"):
        minidl.load("run").predict(["a text alone", "and another"])


def test_tokenizer_is_learned_from_training_rows_only(cli):
    texts, labels = make_reviews(60)
    markers = ["".join(np.random.default_rng(row).choice(list("jkqvwxz"), 6)) for row in range(60)]
    texts = [f"{text} {marker} {marker}" for text, marker in zip(texts, markers, strict=True)]
    write_table("train.csv", review=texts, label=labels)
    cli.init_and_train("train.csv", overrides=ONE_EPOCH)
    (encoder,) = minidl.load("run").pipeline.encoders.values()
    splits = read_splits_by_line()
    expected = [splits[row + 2] == "train" for row in range(60)]
    assert [marker in encoder.tokenizer for marker in markers] == expected


@pytest.mark.parametrize("has_other_column", [False, True])
def test_texts_that_differ_in_case_or_punctuation_stay_in_one_split(cli, has_other_column):
    texts, labels = make_reviews(40)
    edits = [str, str.upper, lambda text: text.replace(" ", ",  ") + "?!", lambda text: f"“{text}”"]
    other_columns = {"paid": np.random.default_rng(0).random(160)} if has_other_column else {}
    write_table(
        "train.csv",
        review=[edit(text) for edit in edits for text in texts],
        label=labels * 4,
        **other_columns,
    )
    cli.init_and_train("train.csv", overrides=ONE_EPOCH)
    splits = np.array([split for _, split in sorted(read_splits_by_line().items())]).reshape(4, 40)
    assert (splits == splits[0]).all() and "val" in splits


@pytest.mark.parametrize(("first_code_point", "separator"), [(0x430, " "), (0x4E00, "")])
def test_the_end_of_a_long_text_decides_the_prediction(cli, first_code_point, separator):
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, first_code_point + rng.integers(30, size=3))) for _ in range(50)]
    endings = {"yes": words[:5], "no": words[5:10]}
    for name, count in (("train.csv", 160), ("new.csv", 20)):
        labels = list(endings) * (count // 2)
        texts = [
            separator.join([*rng.choice(words[10:], 300), *rng.choice(endings[label], 10)])
            for label in labels
        ]
        write_table(name, review=texts, label=labels)
    assert "text-truncated" not in cli.init_and_train("train.csv", overrides=["train.folds=1"]).codes
    assert cli.evaluate("new.csv")["accuracy"] > 0.9


def test_multilingual_vocabulary_is_trimmed_without_changing_the_features(cli):
    texts, _ = write_reviews("train.csv", 40)
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    words = sorted({f"▁{word}" for text in texts for word in text.split()})
    pieces = [*special_tokens, "▁привет", "я", "▁Late", *words, "▁мир", "▁", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    token_conf = json.dumps({"vocabulary": len(pieces), "length": 256})
    backbone = minidl.build("minilm", overrides=["pretrained=null", f"layers.text.token_conf={token_conf}"])
    Path("model").mkdir()
    save_file(backbone.state_dict(), "model/model.safetensors")
    tokenizer.save("model/tokenizer.json")
    Path("model/config.json").write_text('{"model_type": "bert"}')
    cli.init_and_train("train.csv", "--pretrained", "model", overrides=[*ONE_EPOCH, "precision=float32"])
    model = minidl.load("run")
    assert len(model.state_dict()["embedding.weight"]) == len(pieces) - 2
    text = f"Late я {texts[0]}"
    features = model.predict([text], layer="features").predictions
    np.testing.assert_allclose(features, backbone.forward([tokenizer.encode(text).ids]), atol=1e-5)


def test_truncated_texts_are_counted(cli, monkeypatch):
    monkeypatch.setattr(text_profile, "MAX_TOKEN_COUNT", 256)
    texts, labels = make_reviews(40)
    write_table("train.csv", review=[f"{texts[0]} " * 5000, *texts[1:]], label=labels)
    assert "over 256 tokens" in cli.init_and_train("train.csv", overrides=ONE_EPOCH).stdout
    assert "of 1 longer text" in cli.run("predict", "run", "train.csv").stderr
    new_texts, new_labels = make_reviews(40, seed=1)
    write_table(
        "new.csv", review=[*(f"{text} " * 300 for text in new_texts[:3]), *new_texts[3:]], label=new_labels
    )
    assert "of 3 longer texts" in cli.run("eval", "run", "new.csv").stderr
    write_table("new.csv", review=new_texts, label=new_labels)
    assert "text-truncated" not in cli.run("eval", "run", "new.csv").codes


def test_one_long_text_does_not_multiply_memory():
    encoder = SentenceEncoder(name="text", shape=(256,))
    texts = ["word " * 1500, *make_reviews(2000)[0]]
    tracemalloc.start()
    encoder.decode_cells(texts, Path())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 * sum(map(len, texts))


def test_overrides_decide_which_columns_are_text(cli):
    texts, labels = make_reviews(40)
    write_table("train.csv", review=texts, name=[text.split()[0] for text in texts], label=labels)
    name_as_text = "data.inputs.reads_name={column: name, type: sentences}"
    cli.init_and_train("train.csv", "data.categorical=[review]", name_as_text, overrides=ONE_EPOCH)
    encoders = minidl.load("run").pipeline.encoders
    assert [encoder.column for encoder in encoders.values() if encoder.type == "sentences"] == ["name"]


def test_regression_on_text(cli):
    for name, count in (("train.csv", 300), ("new.csv", 60)):
        texts, labels = make_reviews(count, count)
        noise = np.random.default_rng(count).normal(0, 1, count)
        write_table(name, review=texts, target=np.where(np.array(labels) == "positive", 150, 100) + noise)
    cli.init_and_train("train.csv", overrides=["train.folds=1"])
    assert cli.evaluate("new.csv")["r2"] > 0.7
