"""Validates batches of tokens, which are integer sequences padded at the end, and buckets their lengths."""

from collections.abc import Mapping

import numpy as np

from minidl.errors import UserError
from minidl.network.node import Node

PADDING = -1
# A batch's length is rounded up to three significant bits, which gives four buckets for each doubling, and
# to a multiple of 4. A few plans then serve all batches, and at most a quarter is added.
_BUCKET_SIGNIFICANT_BITS = 3
_MIN_BUCKET_WIDTH = 4


class TokenInput:
    """A `node` that outputs tokens, in a subgraph of `nodes`: an input, or a truncation of one."""

    unsupported_layer: Node | None
    """The first node that reads this input's padded sequences but does not support padding."""

    def __init__(self, node: Node, nodes: list[Node]) -> None:
        self.name = node.name
        self.source_name = node.inputs[0] if node.inputs else node.name
        self.vocabulary = node.tensor_spec.vocabulary
        self.max_length = node.shape[0]
        padded_names = {other.name for other in nodes if other.token_input == node.name}
        self.unsupported_layer = None
        for other in nodes:
            supports_padding = node.name in (other.padded_by, other.memory_padded_by)
            if not supports_padding and padded_names.intersection(other.inputs):
                self.unsupported_layer = other
                break

    def measure_lengths(self, tokens: np.ndarray, first_sample: int) -> np.ndarray:
        """Return the length of each sequence in `tokens` (N, length), as int32 (N,).

        Invalid tokens raise UserError before any kernel indexes with them. It counts from `first_sample`.
        """
        if tokens.dtype.kind not in "iu" or tokens.min() < PADDING or tokens.max() >= self.vocabulary:
            is_valid = (tokens >= PADDING) & (tokens < self.vocabulary) & (tokens == np.floor(tokens))
            rule = f"tokens are integers from 0 to {self.vocabulary - 1}, or -1 for padding"
            self._reject_tokens(tokens, ~is_valid, rule, first_sample)
        is_token = tokens >= 0
        is_interior_padding = is_token[:, 1:] > is_token[:, :-1]
        self._reject_tokens(tokens, is_interior_padding, "padding belongs at the end", first_sample)
        lengths = is_token.sum(1, dtype=np.int32)
        if self.unsupported_layer and lengths.min() < self.max_length:
            raise UserError(
                f"sample {first_sample + lengths.argmin()} has {lengths.min()} of the {self.max_length} "
                f"tokens of {self.name!r}, and padding would change the output of layer "
                f"{self.unsupported_layer.name!r} ({self.unsupported_layer.layer.type}); "
                "use another layer there, or sequences "
                "of the full length"
            )
        return lengths

    def _reject_tokens(
        self, tokens: np.ndarray, is_invalid: np.ndarray, rule: str, first_sample: int
    ) -> None:
        """Raise UserError for the first token at which the mask `is_invalid` is set, if there is one."""
        if is_invalid.any():
            sample, position = np.argwhere(is_invalid)[0]
            raise UserError(
                f"layer {self.name!r}: sample {first_sample + sample} has {tokens[sample, position]} "
                f"at position {position}, but {rule}"
            )

    def get_bucket_length(self, longest_length: int) -> int:
        """Return the padded length of a batch whose longest sequence has `longest_length`."""
        dropped_bits = max(longest_length.bit_length() - _BUCKET_SIGNIFICANT_BITS, 0)
        bucket_width = max(1 << dropped_bits, _MIN_BUCKET_WIDTH)
        rounded_length = longest_length + -longest_length % bucket_width
        return min(max(rounded_length, bucket_width), self.max_length)


def measure_batch(
    token_inputs: list[TokenInput], inputs: Mapping[str, np.ndarray], first_sample: int
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return the sequence lengths (N,) and the padded length of each of `token_inputs` in `inputs`."""
    lengths = {}
    padded_lengths = {}
    tokens = dict(inputs)
    for token_input in token_inputs:
        name = token_input.name
        tokens[name] = tokens[token_input.source_name][:, : token_input.max_length]
        lengths[name] = token_input.measure_lengths(tokens[name], first_sample)
        padded_lengths[name] = token_input.get_bucket_length(int(lengths[name].max()))
    return lengths, padded_lengths
