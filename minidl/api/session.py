"""`train`, and the `Session` that every rank executes for it."""

import copy
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minidl import kernels, plugins
from minidl.api.in_memory import wrap_in_memory
from minidl.api.models import read_config
from minidl.api.pretrained import load_pretrained
from minidl.api.recorder import DirectoryRecorder, Recorder, route_diagnostics
from minidl.config import Config
from minidl.config.loading import ConfigSource
from minidl.config.overrides import to_override_list
from minidl.data import Data
from minidl.data.source import InMemoryData
from minidl.diagnostics import report_diagnostic
from minidl.errors import UserError
from minidl.inference.sampling import validate_network_for_tasks
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.serialization.model_file import StoredSplit, read_model_file
from minidl.serialization.run_directory import RunDirectory
from minidl.training.data_loading import load_config_data, resolve_layer_sizes
from minidl.training.evaluation import calibrate_outputs
from minidl.training.frozen_prefix import cache_frozen_prefix
from minidl.training.initialization import fit_layers
from minidl.training.kernel_ridge import fit_kernel_ridge
from minidl.training.model import Model
from minidl.training.parallel import Communicator, create_communicator, limit_threads
from minidl.training.resuming import SavedRun, require_resumable
from minidl.training.trainer import EpochCallback, RefitTrainer, Trainer
from minidl.utils.files import PathLike
from minidl.utils.shapes import Arrays


def train(
    config: ConfigSource | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
    *,
    data: Any = None,
    callbacks: Iterable[EpochCallback] = (),
    resume: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Model:
    """Train `config` into the directory `out`, or resume the run in `resume`. Return the run's best model.

    `overrides` are KEY=VALUE strings, as on the command line: ["train.epochs=3"]. `data` is (inputs, targets)
    or a data frame, and replaces the config's files. Each of `callbacks` is called with the model and the
    metrics after every epoch, and stops the run by returning True. `overwrite` allows replacing a run in
    `out`. `quiet` turns off printing; warnings are still issued.
    """
    communicator = create_communicator()
    with communicator.abort_on_error(), route_diagnostics(quiet, communicator.is_root) as diagnostics:
        run = None if out is None else RunDirectory(out)
        is_resumed = resume is not None
        if resume is not None:
            run = _open_resumed_run(resume, out, overwrite)
            config = config or run.config
        if config is None:
            raise UserError("name a config (try `minidl train digits`), or a run to resume: --resume DIR")

        overrides = to_override_list(overrides)
        data_options = None
        in_memory = None
        if data is not None:
            data_section = read_config(config, overrides, is_resumed, data={}).data
            data_options, in_memory = wrap_in_memory(data, data_section)
        validated_config = read_config(config, overrides, is_resumed, data_options)

        recorder = Recorder()
        if communicator.is_root:
            recorder = DirectoryRecorder(
                run, diagnostics, resume=is_resumed, overwrite=overwrite, quiet=quiet
            )
        with recorder:
            return Session(validated_config, communicator, recorder, in_memory).train_model(callbacks)


def _open_resumed_run(path: PathLike, out: PathLike | None, overwrite: bool) -> RunDirectory:
    """Return the run at `path`, after checking that it can be resumed with these arguments of `train`."""
    if overwrite or (out is not None and Path(out).resolve() != Path(path).resolve()):
        raise UserError("a run is resumed in its own directory, so omit --out and --overwrite")
    run = RunDirectory(path)
    require_resumable(run)
    if run.last.exists():  # validating the config could only report a plugin's types as unknown
        plugins.require_plugins(read_model_file(run.last).description["plugins"], path)
    return run


class Session:
    """One rank's part in a training run. `in_memory` replaces the files of the config's data."""

    def __init__(
        self,
        config: Config,
        communicator: Communicator,
        recorder: Recorder,
        in_memory: InMemoryData | None = None,
    ) -> None:
        self._config = config
        self._communicator = communicator
        self._recorder = recorder
        self._in_memory = in_memory

    def train_model(self, callbacks: Iterable[EpochCallback] = ()) -> Model:
        """Train, calibrate, refit if the split needs it, and evaluate. Return the final model."""
        default_thread_count = self._communicator.get_thread_count(kernels.get_settings().threads)
        with limit_threads(self._config.train.threads or default_thread_count):
            saved_run = self._communicator.broadcast(self._recorder.open_run())
            if saved_run is not None:
                resolve_layer_sizes(self._config, saved_run.load_pipeline())
                saved_run.reconcile_config(self._config)
                if saved_run.is_complete(self._config):
                    self._recorder.print_message(
                        f"{saved_run.run.path} has finished. To continue, raise train.epochs, "
                        "or the patience, max_steps or max_seconds that ended it."
                    )
                    return Model.from_model_file(saved_run.best, saved_run.run.best)

            trainer = self._create_trainer(saved_run)
            with self._recorder.record_training(trainer, saved_run):
                trainer.fit(list(callbacks))
            model = trainer.model
            model.load_state_dict(trainer.best_weights)
            model.kernel_ridge = self._communicator.run_on_root(lambda: fit_kernel_ridge(model, trainer.data))
            is_calibrated = trainer.data.val is not None and calibrate_outputs(model, trainer.data.val)
            self._recorder.save_best_model(trainer, is_calibrated or model.kernel_ridge is not None)
            if self._config.train.refit and trainer.data.needs_refit:
                model = self._refit_model(trainer, saved_run)
            self._recorder.finish_run(trainer)
            return model

    def _create_trainer(self, saved_run: SavedRun | None) -> Trainer:
        """Load the data, and return a trainer with initial weights or with the state of `saved_run`."""
        data = self._load_data(saved_run)
        model = self._create_model(self._config, data)
        model.stored_split = StoredSplit(data.assignment.to_arrays())
        trainer = Trainer(model, data, self._communicator)
        if saved_run is None:
            self._initialize_weights(trainer, print_listing=True)
        else:
            saved_run.restore_trainer(trainer)
            for diagnostic in saved_run.diagnostics:
                report_diagnostic(diagnostic)
        validate_network_for_tasks(model)
        cache_frozen_prefix(model, data.get_splits().values(), self._communicator)
        return trainer

    def _load_data(self, saved_run: SavedRun | None) -> Data:
        """Return the config's data, with the pipeline and the split of any `saved_run`."""
        require_memory(build_graph(self._config), 1)
        pipeline = saved_run.load_pipeline() if saved_run else None
        stored_split = saved_run.checkpoint.split if saved_run else None
        with self._communicator.run_root_first():  # so that only the root downloads data or fills a cache
            data = load_config_data(self._config, pipeline, self._in_memory, stored_split)
        if data.fingerprint != self._communicator.broadcast(data.fingerprint):
            raise UserError("this rank read different data than rank 0")
        return data

    def _create_model(self, config: Config, data: Data) -> Model:
        """Return an untrained model, or raise UserError if a rank's batch does not fit in memory."""
        batch_size = min(config.train.batch_size, len(data.train))
        require_memory(build_graph(config), math.ceil(batch_size / self._communicator.size))
        return Model(config, config.train.seed, pipeline=data.pipeline)

    def _initialize_weights(self, trainer: Trainer, print_listing: bool) -> None:
        """Load any pretrained weights, and then fit the layers that initialize themselves from data."""
        model = trainer.model
        pretrained = model.config.pretrained

        def load_weights() -> Arrays:
            assert pretrained is not None
            listing = load_pretrained(model, pretrained)
            if print_listing:
                self._recorder.print_message(listing)
            return model.state_dict()

        if pretrained:
            model.load_state_dict(self._communicator.run_on_root(load_weights))
        fit_layers(model, trainer.data.train, self._communicator)

    def _refit_model(self, trainer: Trainer, saved_run: SavedRun | None) -> Model:
        """Return a new model trained on the training and validation rows of the finished `trainer`.

        Some splits hold out rows that the final model cannot do without: the latest ones, or some of only a
        few groups. The pipeline is fitted again too, since those rows may have new categories and later
        dates. It keeps the validated model's calibration.
        """
        validated_model = trainer.model
        data = trainer.data.merge_validation(refit_pipeline=True)
        config = copy.deepcopy(self._config)
        resolve_layer_sizes(config, data.pipeline)
        model = self._create_model(config, data)
        refit_trainer = RefitTrainer(model, data, trainer)
        if saved_run is None or not saved_run.restore_refit(refit_trainer):
            self._initialize_weights(refit_trainer, print_listing=False)
        cache_frozen_prefix(model, [data.train], self._communicator)
        with self._recorder.record_refit(trainer, refit_trainer):
            refit_trainer.fit()

        with model.use_averaged_weights():
            weights = model.state_dict()
        model.load_state_dict(weights)
        if validated_model.kernel_ridge:
            model.kernel_ridge = self._communicator.run_on_root(lambda: fit_kernel_ridge(model, data))
        model.stored_split = validated_model.stored_split
        model.validated_file = validated_model.to_model_file(trainer.best_weights)
        self._recorder.save_refitted_model(model)
        return model
