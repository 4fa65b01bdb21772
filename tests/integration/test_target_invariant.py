"""Targets mean what the user meant: generated columns get the task, and the values, that generated them."""

import itertools

import numpy as np
import pytest

from minidl.tasks import TASKS, Targets, TrainingSet, propose_task

WORDS = [
    "agree",
    "disagree",
    "neutral",
    "good",
    "poor",
    "fair",
    "red",
    "blue",
    "green",
    "sport",
    "food",
    "news",
]
MODIFIERS = ["strongly", "very", "somewhat", "not", "light", "dark"]
SEEDS = range(25)


def round_trip(cells, requested_type=None):
    """Return the task that `init` proposes for `cells`, and what a perfect model would write for them."""
    labels, indices = np.unique(cells, return_inverse=True)
    targets = Targets(indices, labels.tolist())
    proposal = propose_task([targets], requested_type=requested_type)
    options = proposal.task if isinstance(proposal.task, dict) else {"type": proposal.task}
    task = TASKS.create(options | {"shape": [proposal.size]})
    (encoded,) = task.validate_targets([targets])
    probabilities = np.eye(proposal.size)[encoded] if encoded.ndim == 1 else encoded.astype(float)
    return task, task.table(probabilities)["prediction"].tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_class_names_with_modifiers_are_classes(seed):
    rng = np.random.default_rng(seed)
    words = rng.choice(WORDS, rng.integers(2, 7), replace=False).tolist()
    modifiers = rng.choice(MODIFIERS, rng.integers(1, 4), replace=False)
    separator = rng.choice([" ", ", ", "/", "-"])
    phrases = [separator.join(pair) for pair in itertools.product(modifiers, words) if rng.random() < 0.8]
    cells = rng.choice(words + phrases, 400).tolist()
    task, predictions = round_trip(cells)
    assert task.type == "classification" and predictions == cells


@pytest.mark.parametrize("requested_type", [None, "multilabel"])
@pytest.mark.parametrize("seed", SEEDS)
def test_label_lists_are_their_labels(seed, requested_type):
    rng = np.random.default_rng(seed)
    separator = str(rng.choice([";", "|", ",", ", ", " ", "#", "/", " + ", "&", "\n"]))
    labels = rng.choice(WORDS, rng.integers(3, 9), replace=False).tolist()
    if separator != " ":
        labels[0] = f"very {labels[0]}"
    label_sets = [set(rng.choice(labels, rng.integers(1, 4)).tolist()) for _ in range(300)]
    task, predictions = round_trip([separator.join(sorted(row)) for row in label_sets], requested_type)
    assert task.type == "multilabel" and set(task.classes) == set(labels)
    assert [set(cell.split(task.separator)) for cell in predictions] == label_sets


def fit_regression(targets, columns):
    """Return `targets` (N,) as a perfect model would predict them."""
    targets = targets[:, None]
    has_log_link = propose_task([Targets(targets)]).loss != "mse"
    task = TASKS["regression"](link="exp" if has_log_link else None)
    task.fit_training_set(TrainingSet(lambda: iter([targets]), lambda: iter(columns)))
    loss_targets = task.for_loss(targets)
    return task.interpret(np.log(loss_targets) if has_log_link else loss_targets)[:, 0]


def make_claims(rng):
    """Return typical targets, unrelated input columns, and a few random rows."""
    row_count = int(rng.integers(3000, 9000))
    columns = [*rng.normal(size=(4, row_count)), rng.integers(3, size=row_count).astype(float)]
    rare_rows = rng.choice(row_count, rng.integers(3, row_count // 1000 + 2), replace=False)
    return rng.normal(1000, 100, row_count), columns, rare_rows


@pytest.mark.parametrize("seed", SEEDS)
def test_rare_large_targets_that_a_column_explains_are_kept(seed):
    rng = np.random.default_rng(seed)
    targets, columns, rare_rows = make_claims(rng)
    targets[rare_rows] = rng.choice([-1, 1]) * rng.uniform(1e5, 1e6, len(rare_rows))
    cause = rng.normal(size=len(targets)) if seed % 2 else np.zeros(len(targets))
    cause[rare_rows] += 10
    np.testing.assert_allclose(fit_regression(targets, [*columns, cause]), targets, rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mistyped_target_changes_little(seed, diagnostics):
    rng = np.random.default_rng(seed)
    targets, columns, rare_rows = make_claims(rng)
    mistyped = targets.copy()
    mistyped[rare_rows[0]] *= 10.0 ** rng.integers(2, 9)
    assert fit_regression(mistyped, columns).mean() == pytest.approx(targets.mean(), rel=1e-3)
    assert [diagnostic.code for diagnostic in diagnostics] == ["targets-clipped"]


def test_several_mistyped_targets_are_rarely_taken_for_genuine(diagnostics):
    kept_count = 0
    for seed in range(100):
        targets, columns, rare_rows = make_claims(np.random.default_rng(seed))
        targets[rare_rows] *= 1000
        kept_count += fit_regression(targets, columns).max() > 2000
    assert kept_count <= 10  # the test's significance level is 5%
