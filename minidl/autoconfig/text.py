"""Profiles text for `init`: tells sentences from categories and ids, and selects a recipe for them."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np

from minidl.autoconfig.backbones import make_pretrained_prefix, select_backbone
from minidl.autoconfig.profile import BackboneSpec, ColumnProfile, DatasetProfile
from minidl.data.encoders.sentences import MAX_BYTES_PER_TOKEN
from minidl.data.encoders.tokenizers import load_pretrained_tokenizer, pad_sequences, train_tokenizer
from minidl.data.source import InitOptions
from minidl.data.sources.text import MIN_TRAINING_CHARACTER_COUNT, TASK_TYPE, TextSource, split_into_windows
from minidl.diagnostics import report_info, report_warning
from minidl.layers import TensorSpec
from minidl.tasks import TASKS, Proposal
from minidl.tasks.base import is_one_class_task
from minidl.tasks.next_token import build_alphabet

ENGLISH_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# With more tokens, a backbone takes too long, and the bag of n-grams has enough to learn from.
_MAX_TOKENS_BY_BACKBONE = {ENGLISH_BACKBONE: 2_000_000, MULTILINGUAL_BACKBONE: 1_000_000}
_MAX_COUNTED_TOKENS = 512  # of each text, toward those limits
MIN_TOKEN_COUNT = 1024
MAX_TOKEN_COUNT = 2**17
_MIN_VOCABULARY_SIZE = 500
_MAX_VOCABULARY_SIZE = 8000
_CHARACTERS_PER_VOCABULARY_ENTRY = 1000
LANGUAGE_MODEL_WINDOW = 64
_MIN_WINDOW_COUNT = 20
_MIN_BUCKET_COUNT = 2**12
_MIN_BAG_SIZE = 8
_MAX_BAG_SIZE = 64
_MIN_EPOCHS = 3
_MAX_EPOCHS = 10
_MIN_OUTPUTS_FOR_FULL_RATE = 16
_BAG_LR_SCALE = 8  # beside a sentence encoder, for short texts
_SHORT_TEXT_TOKEN_COUNT = 100
_MAX_LENGTH_LR_SCALE = 5
_MAX_BAG_WEIGHT_COUNT = 2**22  # of all folds, before the buckets are rounded up
_MAX_PROFILED_TEXTS = 2000
_MAX_PROFILED_LENGTH = 4096  # characters of each text
_MAX_EXAMPLE_COUNT = 256
_BYTES_PER_TOKEN = 4
_LENGTH_HEADROOM = 4  # new texts may be longer than the longest one seen
_LANGUAGE_SAMPLE_LENGTH = 200  # characters of each text

_MIN_DISTINCT_TEXTS = 10
_MIN_SENTENCE_WORDS = 6
_MIN_PHRASE_WORDS = 3
# With a smaller fraction of distinct values, a column is categorical.
_MIN_DISTINCT_SENTENCE_FRACTION = 0.05
_MIN_DISTINCT_PHRASE_FRACTION = 0.2
_MAX_CAPITALIZED_FRACTION = 0.75  # of the words; more suggests proper names
# Chinese, Japanese and Thai have no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|(?<!\w)[^\W\d_]+(?!\w)")


def profile_dataset(source: TextSource, init_options: InitOptions) -> DatasetProfile:
    """Return the profile of a text file, for a character-level language model."""
    text = source.read_text(MIN_TRAINING_CHARACTER_COUNT)
    length = min(LANGUAGE_MODEL_WINDOW, len(text) // _MIN_WINDOW_COUNT)
    windows = split_into_windows(text, length)
    training_count = math.ceil((1 - source.validation - source.test) * len(windows))
    vocabulary_size = len(build_alphabet([windows[:training_count]]))
    report_info(
        "text-file-profiled",
        f"A text of {len(text):,} characters, read in windows of {length}. "
        "If it is a table, name a column with --target.",
    )
    source.check_repetition(text)
    backbone = BackboneSpec(TensorSpec((length,), np.dtype(np.int32), vocabulary_size), "next_character")
    explanation = "It predicts the next character, and `minidl sample RUN` generates text with it."
    proposal = Proposal(TASK_TYPE, vocabulary_size, TASKS[TASK_TYPE].loss, explanation)
    return DatasetProfile(
        sample_count=training_count, inputs={"text": backbone}, outputs={"output": proposal}
    )


def is_text_column(cells: list[str], is_only_input: bool = False) -> bool:
    """Return whether `cells` have several words and seldom repeat. The only input may hold mere names."""
    texts = subsample_texts([cell for cell in cells if cell])
    distinct_texts = list(dict.fromkeys(texts))
    if len(distinct_texts) < _MIN_DISTINCT_TEXTS:
        return False
    characters = "".join(distinct_texts)
    if 2 * sum(map(str.isdigit, characters)) > sum(map(str.isalpha, characters)):
        return False  # dates and codes
    if np.mean([" " in text or not text.isascii() for text in distinct_texts]) < 0.5:
        return False  # paths and URLs
    distinct_fraction = len(distinct_texts) / len(texts)
    word_lists = [_WORD.findall(text) for text in distinct_texts]
    median_word_count = np.median([len(words) for words in word_lists])
    if median_word_count >= _MIN_SENTENCE_WORDS:
        return distinct_fraction > _MIN_DISTINCT_SENTENCE_FRACTION
    if distinct_fraction <= _MIN_DISTINCT_PHRASE_FRACTION:
        return False
    return is_only_input or bool(median_word_count >= _MIN_PHRASE_WORDS and _has_common_words(word_lists))


def _has_common_words(word_lists: list[list[str]]) -> bool:
    """Return whether most words recur across the texts, and are not proper names."""
    counts = Counter(word for words in word_lists for word in set(words))
    recurring_count = sum(count for count in counts.values() if count > 1)
    capitalized_count = sum(count for word, count in counts.items() if word[0].isupper())
    total = counts.total()
    return 2 * recurring_count > total and capitalized_count <= _MAX_CAPITALIZED_FRACTION * total


def subsample_texts(texts: list[str]) -> list[str]:
    """Return as many evenly spaced `texts` as profiling needs."""
    return texts[:: len(texts) // _MAX_PROFILED_TEXTS + 1]


def profile_column(cells: list[str], init_options: InitOptions) -> ColumnProfile | None:
    """Return the profile of a table's column, or None if its `cells` are not texts."""
    if init_options.is_declared or is_text_column(cells, init_options.is_only_input):
        return profile_texts(subsample_texts(cells), max(cells, key=len), len(cells), init_options)
    return None


def profile_texts(
    texts: list[str], longest_text: str, total_count: int, init_options: InitOptions
) -> ColumnProfile:
    """Select the recipe and tokenizer for `total_count` texts, of which `texts` is a sample."""
    texts = [" ".join(text.split())[:_MAX_PROFILED_LENGTH] for text in texts]
    examples = texts[:: len(texts) // _MAX_EXAMPLE_COUNT + 1]
    default_source = None if init_options.pretrained else _select_default_backbone(texts, total_count)
    backbone = select_backbone(init_options.pretrained, default_source)
    options: dict[str, Any]
    if backbone:
        options = {"tokens_of": backbone.pretrained["source"]}
        tokenizer = load_pretrained_tokenizer(options["tokens_of"])
    else:
        report_info("trained-from-scratch", "The network is a linear model on TF-IDF, trained from scratch.")
        options = {"vocabulary": _choose_vocabulary_size(total_count * np.mean(list(map(len, texts))))}
        tokenizer = train_tokenizer(examples, options["vocabulary"])
    example_ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(examples)]
    mean_token_count = np.mean(list(map(len, example_ids)))
    example = max(texts[:20], key=len)[:60]
    report_info("texts-profiled", f"Texts of about {mean_token_count:.0f} tokens, such as {example!r}.")

    length = _choose_sequence_length(
        len(tokenizer.encode(longest_text[: MAX_BYTES_PER_TOKEN * MAX_TOKEN_COUNT]))
    )
    arguments = _choose_recipe_arguments(
        total_count, total_count * mean_token_count, init_options.output_count
    )
    if init_options.is_only_input:
        arguments |= _choose_bag_rates(backbone is not None, mean_token_count, arguments["dense_lr_scale"])
    vocabulary = tokenizer.get_vocab_size()
    prefix = {}
    if backbone:
        token_conf = backbone.layers[0]["token_conf"]
        vocabulary = backbone.vocabulary or vocabulary
        if is_one_class_task(init_options.task):  # its recipe has only the backbone
            length = token_conf["length"]
        truncation = {"name": "first_tokens", "type": "truncate", "length": token_conf["length"]}
        prefix = make_pretrained_prefix(backbone, [truncation, *backbone.get_layers()], int8=True)
    spec = TensorSpec((length,), np.dtype(np.int32), vocabulary)
    recipe = "text_features" if backbone else "text"
    example_tokens = pad_sequences(example_ids, min(length, max([1, *map(len, example_ids)])))
    return ColumnProfile(BackboneSpec(spec, recipe, arguments, prefix, example_tokens), options)


def _select_default_backbone(texts: list[str], total_count: int) -> str | None:
    """Return the sentence encoder for `total_count` texts like `texts`, or None if it would take too long."""
    import chardet

    # The detector reads only a prefix, so the texts are shuffled.
    order = np.random.default_rng(0).permutation(len(texts))
    sample = "\n".join(texts[index][:_LANGUAGE_SAMPLE_LENGTH] for index in order)
    language = chardet.detect(sample.encode(errors="replace"))["language"]
    source = ENGLISH_BACKBONE if language == "en" else MULTILINGUAL_BACKBONE
    token_counts = [len(text.encode(errors="replace")) / _BYTES_PER_TOKEN for text in texts]
    if total_count * np.minimum(token_counts, _MAX_COUNTED_TOKENS).mean() > _MAX_TOKENS_BY_BACKBONE[source]:
        report_info(
            "backbone-too-slow",
            f"A sentence encoder would take long on so much text; --pretrained {source} adds it.",
        )
        return None
    return source


def _choose_vocabulary_size(character_count: float) -> int:
    """Return the number of tokens to learn. Few texts get short tokens, whose n-grams recur more often."""
    size = int(round(character_count / _CHARACTERS_PER_VOCABULARY_ENTRY, -2))
    return min(max(size, _MIN_VOCABULARY_SIZE), _MAX_VOCABULARY_SIZE)


def _choose_sequence_length(longest_token_count: int) -> int:
    """Return the data layer's length, a power of two. A shorter text does not pay for it."""
    if longest_token_count > MAX_TOKEN_COUNT:
        report_warning(
            "text-truncated",
            f"Texts of over {MAX_TOKEN_COUNT:,} tokens are truncated; "
            "the data layer's token_conf.length sets that.",
        )
    length = _round_up_to_power_of_two(_LENGTH_HEADROOM * longest_token_count)
    return min(MAX_TOKEN_COUNT, max(MIN_TOKEN_COUNT, length))


def _choose_recipe_arguments(text_count: int, token_count: float, output_count: int) -> dict[str, float]:
    """Return the training settings, and the shape of the bag of n-grams."""
    batch_size, folds = 128, 1
    if text_count < 1000:
        batch_size, folds = 16, 5
    elif text_count < 5000:
        batch_size, folds = 32, 5
    elif text_count < 20_000:
        folds = 3
    size = min(max(_round_up_to_power_of_two(1.5 * output_count), _MIN_BAG_SIZE), _MAX_BAG_SIZE)
    # Every step updates all weights, so their number sets its duration.
    bucket_count = max(min(token_count, _MAX_BAG_WEIGHT_COUNT / (size * folds)), _MIN_BUCKET_COUNT)
    return {
        "batch_size": batch_size,
        "folds": folds,
        "size": size,
        "buckets": _round_up_to_power_of_two(bucket_count),
        # A label of few classes holds little information, so the network soon memorizes it.
        "epochs": min(max(round(1.5 * math.log2(2 * output_count)), _MIN_EPOCHS), _MAX_EPOCHS),
        "dense_lr_scale": 0.3 if output_count < _MIN_OUTPUTS_FOR_FULL_RATE else 1,
    }


def _choose_bag_rates(has_backbone: bool, mean_token_count: float, dense_lr_scale: float) -> dict[str, float]:
    """Return Adam's `eps` and the bag's `lr_scale`, for a network with no other input, which they would slow.

    An eps above the bag's gradients makes its steps proportional to them, so rare n-grams get small weights.
    """
    if not has_backbone:
        return {"eps": 0.01, "bag_lr_scale": 200}
    # A longer text has smaller TF-IDF values, and the sentence encoder reads less of it.
    length_scale = min(max(mean_token_count / _SHORT_TEXT_TOKEN_COUNT, 1), _MAX_LENGTH_LR_SCALE)
    return {"eps": 1e-4, "bag_lr_scale": round(_BAG_LR_SCALE * length_scale / dense_lr_scale)}


def _round_up_to_power_of_two(number: float) -> int:
    return 2 ** (math.ceil(number) - 1).bit_length()
