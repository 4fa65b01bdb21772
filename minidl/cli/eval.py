"""`minidl eval`."""

import json
import math
from pathlib import Path

from minidl.api import load
from minidl.cli.arguments import apply_data_overrides, get_precision_override
from minidl.data.loading import load_evaluation_split
from minidl.errors import UserError
from minidl.report.evaluation_output import convert_to_json, print_evaluation
from minidl.training.evaluation import evaluate_split, select_evaluation_batch_size
from minidl.training.held_out import load_model_data, select_held_out_split
from minidl.utils.terminal import print_info


def run(run_path: Path, arguments: list[str], masks: Path | None, as_json: bool) -> None:
    model = load(run_path, get_precision_override(arguments))
    if not model.pipeline.is_fitted:
        raise UserError(
            f"{run_path} was not trained on a data source, so it has no pipeline to evaluate with"
        )
    paths = apply_data_overrides(arguments, model.config)
    if len(paths) > 1 or (masks and not paths):
        raise UserError(
            "give one DATA; a directory of masks goes with it as --masks, and of images as --target"
        )
    training_split = None
    if paths:
        description = paths[0]
        split = load_evaluation_split(Path(paths[0]), masks, model.config.data, model.pipeline)
    else:
        model = model.get_evaluation_model()
        apply_data_overrides(arguments, model.config)
        data = load_model_data(model)
        description, split = select_held_out_split(data)
        training_split = data.train
    split.report_diagnostics()
    batch_size = select_evaluation_batch_size(model)
    evaluation = evaluate_split(model, split, batch_size, details=True, training_split=training_split)
    if not math.isfinite(evaluation.loss):
        raise UserError(
            f"the loss on {description} is not finite: some inputs are far outside the training data's range"
        )
    if as_json:
        print(json.dumps(convert_to_json(evaluation)))
    else:
        print_info(f"{evaluation.sample_count:,} samples of {description}")
        print_evaluation(evaluation)
