import numpy as np
import pytest
from support.reports import ReportPage
from support.small_data import make_dense_config
from support.small_runs import call_during_step, train_small_run

import minidl
from minidl.report.training_checks import check_overfitting


def test_dead_units_and_vanishing_gradients_are_reported(tmp_path, monkeypatch, diagnostics):
    def saturate_relu(trainer):
        model = trainer.model
        model.load_state_dict(model.state_dict() | {"norm.bias": np.full(6, -1e3, np.float32)})

    call_during_step(monkeypatch, 1, saturate_relu)
    train_small_run(tmp_path)
    messages = {diagnostic.code: diagnostic.message for diagnostic in diagnostics}
    assert "'norm.relu'" in messages["dead-units"] and "'conv', 'norm'" in messages["vanishing-gradient"]
    assert all(messages[code] in ReportPage(tmp_path).text for code in ("dead-units", "vanishing-gradient"))


def test_memorized_noise_is_reported_once(tmp_path, diagnostics):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(300, 30)), 1 * (rng.random(300) < 0.1)
    minidl.train(make_dense_config(30, 2), tmp_path, data=data, quiet=True)
    assert "overfitting" in {diagnostic.code for diagnostic in diagnostics}
    text = ReportPage(tmp_path).text
    assert text.count("The model overfits") == 1 and "beat the baseline" in text


@pytest.mark.parametrize("losses", [[1, 0.5, 0.4, 0.41], [1, 0.01, 0.02, 0.02], [1, 0.5, 0.4, 0.9]])
def test_noise_in_the_validation_loss_is_not_overfitting(losses, diagnostics):
    check_overfitting(
        [{"epoch": epoch, "train_loss": 0.1**epoch, "val_loss": loss} for epoch, loss in enumerate(losses, 1)]
    )
    assert diagnostics == []
