"""The pretrained transformers, which are downloaded from the Hugging Face hub, against `transformers`."""

import numpy as np
import pytest
import torch
from support.beside_torch import relative_error
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import minidl
from minidl.hub import load_backbone

DINO = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["My card has not arrived.", "Why?", "The café charged me twice for one espresso, " * 9]


def build_model(published, layers, **sections):
    return minidl.build(
        {"blocks": published.blocks, "layers": layers, "pretrained": published.pretrained, **sections}
    )


@pytest.mark.parametrize(("height", "width"), [(224, 224), (70, 126)])
@torch.no_grad()
def test_dinov2_features_and_patches_match(height, width):
    x = minidl.ops.bilinear(
        np.random.default_rng(0).standard_normal((2, 30, 30, 3), np.float32), (height, width)
    )
    published = load_backbone(DINO)
    expected = AutoModel.from_pretrained(DINO)(torch.from_numpy(x).permute(0, 3, 1, 2))
    published.layers[0]["image_conf"] |= {"img_size": width, "img_size_y": height}
    np.testing.assert_allclose(
        build_model(published, published.layers).forward(x), expected.pooler_output, atol=1e-3, rtol=0
    )
    patches = build_model(
        published,
        [
            published.layers[0],
            *published.get_layers(published.feature_levels[-1].layer),
            {"block": "patch_image"},
        ],
    ).forward(x)
    image = expected.last_hidden_state[:, 1:].unflatten(1, (height // 14, width // 14))
    np.testing.assert_allclose(patches, image, atol=1e-3, rtol=0)


@torch.no_grad()
def test_minilm_tokens_and_features_match():
    tokenizer = Tokenizer.from_file(str(load_backbone(MINILM).tokenizer))
    tokens = np.full((3, 256), -1)
    batch = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    token_mask = batch["attention_mask"][..., None]
    expected = (AutoModel.from_pretrained(MINILM)(**batch).last_hidden_state * token_mask).sum(
        1
    ) / token_mask.sum(1)
    tokenizer.no_padding()
    for row, encoded in zip(tokens, tokenizer.encode_batch(SENTENCES), strict=True):
        row[: len(encoded)] = encoded.ids
    np.testing.assert_allclose(minidl.build("minilm").forward(tokens), expected, atol=1e-3, rtol=0)


def test_dinov2_fine_tuning_step_matches():
    x = np.random.default_rng(0).standard_normal((2, 28, 42, 3), np.float32)
    published = load_backbone(DINO)
    reference = AutoModel.from_pretrained(DINO)
    reference(torch.from_numpy(x).permute(0, 3, 1, 2)).pooler_output.square().mean().backward()
    published.layers[0]["image_conf"] |= {"img_size": 42, "img_size_y": 28}
    model = build_model(published, published.layers, loss="mse", optimizer={"type": "sgd", "lr": 1})
    initial_weights = model.state_dict()
    model.train_batch(x, np.zeros((2, 384), np.float32))
    for name, parameter in {
        "patches.weight": reference.embeddings.patch_embeddings.projection.weight,
        "blocks.3.scale1.weight": reference.encoder.layer[3].layer_scale1.lambda1,
        "blocks.5.fc2.bias": reference.encoder.layer[5].mlp.fc2.bias,
    }.items():
        assert (
            relative_error(initial_weights[name] - model.state_dict()[name], parameter.grad.numpy()) < 1e-3
        ), name


def test_checkpoint_of_a_sequence_classifier_loads(tmp_path):
    AutoModelForSequenceClassification.from_pretrained(MINILM).save_pretrained(tmp_path)
    model = minidl.build("minilm", overrides=[f"pretrained={tmp_path}"])
    np.testing.assert_equal(model.state_dict(), minidl.build("minilm").state_dict())
