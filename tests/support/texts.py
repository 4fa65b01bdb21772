"""Synthetic reviews, in which one word determines the label."""

import numpy as np

NEUTRAL_WORDS = [
    "the",
    "a",
    "my",
    "this",
    "very",
    "was",
    "is",
    "today",
    "again",
    "and",
    "but",
    "shop",
    "parcel",
]
WORDS_BY_LABEL = {"positive": ["lovely", "superb", "quick"], "negative": ["broken", "awful", "late"]}


def make_reviews(count, seed=0):
    """Return `count` texts and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(WORDS_BY_LABEL), count).tolist()
    texts = []
    for label in labels:
        words = [*rng.choice(NEUTRAL_WORDS, rng.integers(4, 10)), rng.choice(WORDS_BY_LABEL[label])]
        texts.append(" ".join(rng.permutation(words)))
    return texts, labels
