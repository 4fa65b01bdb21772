"""A config's loss in PyTorch. Outputs are indexed (batch, channels, ...)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .description import Options, get_section

LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the mean loss of `logits` (batch, classes, ...) over the `labels` that are not -1."""
    if logits.ndim == 3:  # PyTorch is faster with one row for each position
        logits = logits.mT.flatten(0, 1)
        labels = labels.flatten()
    return functional.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=label_smoothing)


def compute_ctc_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss of `logits` (batch, classes, length) for `labels` that are padded with -1."""
    input_lengths = torch.full((len(logits),), logits.shape[2])
    return functional.ctc_loss(
        logits.permute(2, 0, 1).log_softmax(2), labels, input_lengths, (labels >= 0).sum(1)
    )


def compute_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one minus the mean soft Dice coefficient of each mask and foreground class, smoothed by 1."""
    probabilities = logits.softmax(1)[:, 1:].flatten(2)
    masks = labels.flatten(1)[:, None] == torch.arange(1, logits.shape[1])[:, None]
    overlaps = (probabilities * masks).sum(2)
    return 1 - ((2 * overlaps + 1) / (probabilities.sum(2) + masks.sum(2) + 1)).mean()


def compute_triplet_loss(embeddings: Tensor, labels: Tensor, margin: float = 1.0) -> Tensor:
    """Return the mean margin loss over all triplets in the batch."""
    distances = torch.cdist(embeddings, embeddings)
    is_negative = labels[:, None] != labels
    is_positive = ~is_negative & ~torch.eye(len(labels), dtype=torch.bool)
    is_triplet = is_positive[:, :, None] & is_negative[:, None]
    losses = functional.relu(distances[:, :, None] - distances[:, None] + margin)
    return (losses * is_triplet).sum() / is_triplet.sum()


def compute_summed_loss(outputs: Tensor, targets: Tensor, losses: list[str]) -> Tensor:
    first_term, *other_terms = (LOSS_FUNCTIONS[name](outputs, targets) for name in losses)
    return sum(other_terms, first_term)


LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": compute_cross_entropy,
    "ctc": compute_ctc_loss,
    "dice": compute_dice_loss,
    "mse": functional.mse_loss,
    "sum": compute_summed_loss,
    "triplet": compute_triplet_loss,
}


def get_loss_function(config: Options) -> LossFunction:
    """Return the config's loss as a function of the outputs and the targets."""
    options = dict(get_section(config, "loss"))
    if "losses" in options:
        options["losses"] = [get_section({"loss": term}, "loss")["type"] for term in options["losses"]]
    return partial(LOSS_FUNCTIONS[options.pop("type")], **options)
