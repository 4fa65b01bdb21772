from pathlib import Path

import numpy as np
import pytest
from support.texts import make_reviews

from minidl.autoconfig import text as text_profile
from minidl.autoconfig.text import is_text_column, profile_texts
from minidl.data.source import InitOptions


def test_sentences_are_told_from_categories_and_ids():
    rng = np.random.default_rng(0)
    texts, _ = make_reviews(500)
    names = ["".join(letters).title() for letters in rng.choice(list("abcdefghij"), (1500, 6))]
    chinese_texts = ["".join(map(chr, rng.integers(0x4E00, 0x4F00, 12))) for _ in range(500)]
    assert all(map(is_text_column, [texts, texts[:12], [*texts[:100], *[""] * 400], chinese_texts]))
    other_columns = {
        "long categories": texts[:12] * 40,
        "ids": [f"AB-{number}-x{number % 7}" for number in range(500)],
        "people": [" ".join(names[row::500]) for row in range(500)],
        "titled people": [
            f"{name}, Mr. {names[row % 20]} {names[row % 7]}" for row, name in enumerate(names)
        ],
        "paths": [f"photos/of/the/old/town/hall/{name}.png" for name in names],
        "timestamps": [f"Mon, {day} Jan 2021 {hour}:00 GMT" for day in range(1, 29) for hour in range(24)],
    }
    assert [name for name, cells in other_columns.items() if is_text_column(cells)] == []
    accepted_alone = [
        name for name, cells in other_columns.items() if is_text_column(cells, is_only_input=True)
    ]
    assert accepted_alone == ["people", "titled people"]


@pytest.mark.parametrize(
    ("words", "is_english"),
    [
        ("the parcel came late and I would not order from this shop again", True),
        ("the coffee at this café was the best that we have had with our friends", True),
        ("das paket kam nicht an und ich werde hier nie wieder etwas bestellen", False),
        ("het pakket kwam te laat en ik zou hier niet meer bestellen", False),
        ("包裹 来得 太晚 了 我 不会 再 从 这家 商店 订购", False),
        ("il pacco non era ancora arrivato e non voglio ordinare da questo negozio", False),
    ],
)
def test_default_backbone_follows_the_language_and_the_size(words, is_english, monkeypatch):
    defaults = []
    monkeypatch.setattr(text_profile, "select_backbone", lambda requested, default: defaults.append(default))
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(words.split(), 8)) for _ in range(50)]
    for total_count in (len(texts), 10**6):
        profile_texts(texts, texts[0], total_count, InitOptions(Path()))
    assert defaults == [
        text_profile.ENGLISH_BACKBONE if is_english else text_profile.MULTILINGUAL_BACKBONE,
        None,
    ]
