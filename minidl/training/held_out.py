"""Selects the split on which a trained model is evaluated."""

from minidl.data import Data, Split
from minidl.errors import UserError
from minidl.training.data_loading import load_config_data
from minidl.training.model import Model


def load_model_data(model: Model) -> Data:
    """Read the data that `model` was trained on, with its stored split."""
    return load_config_data(model.config, model.pipeline, stored_split=model.stored_split)


def select_held_out_split(data: Data) -> tuple[str, Split]:
    """Return a description of the test split of `data`, or else its validation split, and that split."""
    if data.test is not None and data.test.samples is not data.train.samples:  # it has its own files
        return "the test split", data.test
    if data.fingerprint != data.pipeline.fingerprint:
        raise UserError(
            "the data has changed since this run, so its held-out split may now have training samples. "
            "Restore it, or name held-out data: minidl eval RUN DATA. The old split is in splits.csv"
        )
    if data.test is not None:
        return "the test split", data.test
    if data.val is None:
        raise UserError("this run held no data out; name some: minidl eval RUN DATA")
    if data.is_cross_validated:
        return "the training data, predicted out of fold", data.val
    return "the validation split, which also selected the best epoch", data.val
