"""scikit-learn estimators. They generate a config as `init` does, and write no files."""

import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from minidl.api.in_memory import wrap_in_memory
from minidl.api.models import read_config
from minidl.api.recorder import Recorder
from minidl.api.session import Session
from minidl.autoconfig.generate import generate_config
from minidl.config.loading import ConfigSource
from minidl.config.overrides import to_override_list
from minidl.data.source import InitOptions
from minidl.diagnostics import redirect_diagnostics
from minidl.training.parallel import Communicator
from minidl.utils.extras import import_extra
from minidl.utils.files import PathLike

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn", "Each of minidl.Classifier and minidl.Regressor")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data


class Estimator(BaseEstimator):
    """What Classifier and Regressor share. After `fit`, `model_` is the trained minidl.Model.

    `config` is a YAML file, a shipped name or a dict; by default, what `init` would write for the data.
    `overrides` are settings such as "train.epochs=3". `pretrained` is the option of `init`, and `force` that
    of `predict`. `random_state` replaces the config's `train.seed`, unless it is None.
    """

    def __init__(
        self,
        config: ConfigSource | None = None,
        overrides: Iterable[str] = (),
        pretrained: str | None = None,
        random_state: Any = None,
        force: bool = False,
    ) -> None:
        self.config = config
        self.overrides = overrides
        self.pretrained = pretrained
        self.random_state = random_state
        self.force = force

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        return tags

    def _validate_inputs(self, x: Any, reset: bool) -> Any:
        """Return `x` as a table or an array. `reset` is true in `fit`.

        A data frame keeps its column types, unless `fit` had an array. A sequence of texts is one column.
        """
        if _is_text_sequence(x):
            x = np.array(list(x), object)[:, None]
        is_data_frame = hasattr(x, "columns")
        if reset:
            self._by_name = is_data_frame
        if not (is_data_frame and self._by_name):
            x = check_array(x, dtype=None, allow_nd=True, ensure_all_finite="allow-nan", estimator=self)
        elif not reset:  # the model matches the columns by name, in any order
            return x
        return validate_data(self, x, reset=reset, skip_check_array=True)

    def _list_overrides(self) -> list[str]:
        """Return `overrides`, after the one that `random_state` stands for."""
        overrides = to_override_list(self.overrides)
        if self.random_state is None:
            return overrides
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        return [f"train.seed={seed}", *overrides]

    def _fit_model(self, x: Any, y: np.ndarray, sample_weight: Any, task_type: str) -> None:
        """Train `model_` on the inputs `x` and the validated targets `y`."""
        inputs = self._validate_inputs(x, reset=True)
        check_consistent_length(x, y, sample_weight)
        if len(y) < 2:
            raise ValueError("one sample is too few to learn from")
        config = self.config
        overrides = self._list_overrides()
        data_section = None if config is None else read_config(config, overrides, data={}).data
        data_options, in_memory = wrap_in_memory((inputs, y), data_section, sample_weight)
        # Profiling and training read the same data; the redirection reports each diagnostic once.
        with redirect_diagnostics(lambda diagnostic: None, propagate=True):
            if config is None:
                init_options = InitOptions(
                    Path(),
                    task=task_type,
                    pretrained=self.pretrained,
                    in_memory=in_memory,
                    options=data_options,
                )
                data_overrides = [override for override in overrides if override.startswith("data.")]
                config, _ = generate_config(init_options, data_overrides)
                data_options = config["data"]
            session = Session(
                read_config(config, overrides, data=data_options), Communicator(), Recorder(), in_memory
            )
            self.model_ = session.train_model()

    def _run_model(self, x: Any) -> Any:
        """Return the model's Prediction for `x`."""
        check_is_fitted(self)
        return self.model_.predict(self._validate_inputs(x, reset=False), force=self.force)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a model file, which `minidl.load` and every command accept."""
        check_is_fitted(self)
        self.model_.save(path, overwrite)


def _is_text_sequence(x: Any) -> bool:
    """Return whether `x` is a list, a 1-D array or a series, and holds only strings."""
    is_one_dimensional = isinstance(x, list | tuple) or len(getattr(x, "shape", ())) == 1
    return is_one_dimensional and len(x) > 0 and all(isinstance(item, str) for item in x)


class Classifier(ClassifierMixin, Estimator):
    """Predicts a class for each row of a table, each text, or each signal or image of an array."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the samples `X` and their labels `y` (n_samples,)."""
        y = column_or_1d(y, warn=True)
        if y.dtype == object and len(set(map(type, y))) > 1:
            raise ValueError("y has a missing value, or labels of several types")
        check_classification_targets(y)
        check_consistent_length(y, sample_weight)
        weighted_labels = y
        if sample_weight is not None:
            weighted_labels = y[np.asarray(sample_weight).ravel()[: len(y)] != 0]
        weighted_classes = np.unique(weighted_labels).tolist()
        if len(weighted_classes) == 1:
            raise ValueError(
                f"y has only one class with a nonzero weight, {weighted_classes}; two are needed"
            )
        # The model learns from class indices, so that no rule for reading files can merge or drop a label.
        classes, class_indices = np.unique(y, return_inverse=True)
        self._fit_model(X, class_indices, sample_weight, "classification")
        self.model_.pipeline.first_task.rename_classes(classes)
        self.model_.validated_file = None  # it has the indices as its class names
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities (n_samples, n_classes), in the order of `classes_`."""
        probabilities = self._run_model(X).probabilities.astype(np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return labels (n_samples,)."""
        result = self._run_model(X)
        index_by_label = {label: index for index, label in enumerate(result.classes)}
        return self.classes_[[index_by_label[label] for label in result.predictions.tolist()]]


class Regressor(RegressorMixin, Estimator):
    """Predicts numbers for each row of a table, each text, or each signal or image of an array."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the samples `X` and their targets `y` (n_samples, ...)."""
        if y is None:
            raise ValueError("Regressor requires y to be passed, but the target y is None")
        y = check_array(y, dtype=np.float64, ensure_2d=False, allow_nd=True, input_name="y", estimator=self)
        self._fit_model(X, y, sample_weight, "regression")
        self.target_shape_ = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions (n_samples, ...), shaped like the training targets."""
        return self._run_model(X).predictions.reshape(-1, *self.target_shape_)
