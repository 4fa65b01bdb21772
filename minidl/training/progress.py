"""`Progress`: the position of a training run, which is stored in its checkpoint."""

import dataclasses

from minidl.config import TrainOptions


@dataclasses.dataclass
class Progress:
    """Together with the weights and the optimizer's state, this determines the rest of a run.

    The field names are keys in checkpoints.
    """

    step: int = 0
    """The number of completed updates."""
    epoch: int = 0
    """The number of completed epochs."""
    batch: int = 0
    """The number of completed steps in the current epoch."""
    epoch_loss: tuple[float, float] = (0.0, 0.0)
    """The current epoch's loss so far, as (total, weight)."""
    recent_loss: tuple[float, float] = (0.0, 0.0)
    """The loss since the last line of the loss log, as (total, weight)."""
    best_score: float | None = None
    best_epoch: int = 0
    """Counted from 1; 0 until the first epoch ends."""
    best_epoch_losses: tuple[float, float] = (0.0, 0.0)
    """The mean training loss and the validation loss of the best epoch."""
    lr_changes: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    """Each `optimizer.lr` that a callback or the schedule set, as (completed epochs, value), in order."""
    elapsed_seconds: float = 0.0
    """The time that counts toward `train.max_seconds`. Without that limit it stays 0."""
    truncated_step: int = 0
    """The latest step at which a limit cut an epoch short, and the weights were validated."""

    def record_step(self, total: float, weight: float) -> None:
        """Count one update, whose loss was `total / weight`."""
        self.step += 1
        self.batch += 1
        self.epoch_loss = (self.epoch_loss[0] + total, self.epoch_loss[1] + weight)
        self.recent_loss = (self.recent_loss[0] + total, self.recent_loss[1] + weight)

    def get_changed_lr(self) -> float | None:
        """Return the latest of `lr_changes` that applies to the current epoch, or None."""
        for epoch, lr in reversed(self.lr_changes):
            if epoch <= self.epoch:
                return lr
        return None

    def count_stale_epochs(self) -> int:
        """Return the epochs since the best one or the last of `lr_changes`, whichever is later."""
        return self.epoch - max([self.best_epoch, *(epoch for epoch, _ in self.lr_changes)])

    def is_at_limit(self, options: TrainOptions) -> bool:
        """Return whether the run has reached `options.max_steps` or `options.max_seconds`."""
        is_out_of_time = options.max_seconds is not None and self.elapsed_seconds >= options.max_seconds
        return is_out_of_time or (options.max_steps is not None and self.step >= options.max_steps)

    def is_finished(self, options: TrainOptions) -> bool:
        """Return whether the run has completed `options.epochs`, has stopped early, or ended at a limit."""
        if self.is_at_limit(options):
            return self.batch == 0 or self.truncated_step == self.step
        is_stopped_early = options.patience is not None and self.epoch - self.best_epoch >= options.patience
        return self.batch == 0 and (self.epoch >= options.epochs or is_stopped_early)
