"""Character-level language modeling: predicts the next character at each position of a text."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.tasks.base import register_task
from minidl.tasks.classification import ClassificationTask
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import compute_cross_entropies
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import Targets
from minidl.utils.shapes import Shape

UNKNOWN_CHARACTER = ""  # token 0: any character that the training text lacks
MAX_ALPHABET_SIZE = 5000  # covers everyday Chinese and Japanese
CAUSALITY_TOLERANCE = 1e-4  # relative change in a logit that rounding can explain


def build_alphabet(windows: Iterable[np.ndarray]) -> list[str]:
    """Return the unknown character, then the most frequent characters in code point order.

    `windows` are arrays of code points, padded with -1.
    """
    counts: Counter[int] = Counter()
    for batch in windows:
        batch_counts = np.bincount(batch[batch >= 0])
        counts.update({int(code): int(batch_counts[code]) for code in np.flatnonzero(batch_counts)})
    most_frequent = sorted(counts, key=lambda code: (-counts[code], code))[:MAX_ALPHABET_SIZE]
    return [UNKNOWN_CHARACTER, *map(chr, sorted(most_frequent))]


def encode_tokens(code_points: np.ndarray, alphabet: list[str]) -> np.ndarray:
    """Return the index in `alphabet` of each of `code_points`: 0 if it is unknown, and -1 for padding."""
    table = _build_token_table("".join(alphabet))
    return table[np.minimum(code_points, len(table) - 2)]


@functools.lru_cache(4)
def _build_token_table(characters: str) -> np.ndarray:
    """Return the token of each code point, then one entry for all larger ones, and one for -1."""
    code_points = list(map(ord, characters))
    table = np.zeros(max(code_points, default=0) + 3, np.int32)
    table[code_points] = np.arange(1, len(code_points) + 1)
    table[-1] = -1
    return table


@register_task("next_token")
class NextTokenTask(ClassificationTask):
    """The next character at each position of a text. The alphabet sets the size of the output layer.

    A target is a whole window of code points, one position longer than the network's input.
    """

    metrics = ("perplexity", "accuracy")

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        return False

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        return None

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        """Return each split's windows (N, length + 1), or raise UserError for an unsuitable network."""
        if len(self.shape) != 2 or self.link != "softmax":
            raise UserError(
                "the task next_token needs the cross_entropy loss and logits at each position, but the layer "
                f"{self.name!r} gives {self.shape}; end with {{type: fc, size: 100, flatten: false}}"
            )
        if any(split.values.shape[1:] != (self.shape[0] + 1,) for split in splits):
            raise UserError(
                "the task next_token needs a text file (data.type: text), and an input as long as the "
                f"{self.shape[0]} positions of the layer {self.name!r}"
            )
        return [split.values for split in splits]

    def get_strata(self, targets: np.ndarray) -> None:
        return None

    def bind_token_input(self, token_input: str) -> str:
        """Return the input whose padding the targets follow: none, since they have their own."""
        return ""

    def get_fitted_layer_options(self) -> dict[str, Any]:
        return {"size": self.shape[-1]}

    def validate_network(self, compute_outputs: Callable[[np.ndarray], np.ndarray], shape: Shape) -> None:
        """Require a causal network. One that sees the next token learns to copy it, and cannot generate."""
        prefix_length = (shape[0] + 1) // 2
        tokens = np.random.default_rng(0).integers(self.class_count, size=(1, *shape))
        changed_tokens = tokens.copy()
        changed_tokens[:, prefix_length:] = (tokens[:, prefix_length:] + 1) % self.class_count
        differences = np.abs(compute_outputs(tokens) - compute_outputs(changed_tokens))[0]
        if differences[:prefix_length].max() > CAUSALITY_TOLERANCE * differences.max():
            raise UserError(
                "the network can see the characters that it has to predict. Give attention `causal: true`, "
                "and use no bidirectional layer and no convolution that reads later positions"
            )

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        """Learn the alphabet, which sets the output's size, and the character counts."""
        batches = list(target_batches)
        self.classes = build_alphabet(batches)
        self.shape = (self.shape[0], len(self.classes))
        super().fit(iter(batches))

    def _count_classes(self, target_batches: Iterator[np.ndarray]) -> np.ndarray:
        return super()._count_classes(map(self.for_loss, target_batches))

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        """Return the next token at each position (N, length) of the windows `targets`; -1 for padding."""
        return encode_tokens(targets[..., 1:], self.classes)

    def get_alphabet(self) -> list[str]:
        return self.classes or super().get_alphabet()

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().flatten_rows(values, self.for_loss(targets))

    def baseline(self) -> tuple[np.ndarray, str]:
        """Return the unigram probabilities, with add-one smoothing, and their description."""
        smoothed_counts = np.add(self.counts, 1.0)
        return smoothed_counts / smoothed_counts.sum(), "the character frequencies"

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each window's mean cross-entropy (N,) under the probabilities `values`."""
        tokens = self.for_loss(targets)
        return compute_cross_entropies(values, tokens).mean(1, where=tokens >= 0)

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        loss = self.errors(values[None], target[None])[0]
        return Example(prediction=f"a loss of {loss:.2f}", text="".join(map(chr, target[target >= 0])))

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        return None

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        return {}

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        counts = self._count_classes(target_batches)
        return {
            "characters": counts.sum(),
            "distinct characters": np.count_nonzero(counts[1:]),
            "unknown characters": counts[0],
        }
