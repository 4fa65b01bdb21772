"""Where the diagnostics of a training session go."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.config import dump_yaml
from minidl.data import SOURCES
from minidl.diagnostics import report_critical, report_info, report_warning

CONFIG = {
    "layers": [{"type": "data", "size": 2}, {"type": "fc", "size": 2}],
    "train": {"epochs": 1},
    "data": {"type": "reporting"},
}


class ReportingSource(minidl.Source):
    type = "reporting"

    def read(self, pipeline):
        for _ in range(2):
            report_info("test-info", "info-marker")
            report_warning("test-warning", "warning-marker")
            report_critical("test-critical", "critical-marker")
        inputs = np.random.default_rng(0).normal(size=(40, 2))
        return minidl.Samples(inputs, (inputs[:, 0] > 0).astype(int))


@pytest.fixture(autouse=True)
def register_source(monkeypatch):
    monkeypatch.setitem(SOURCES._classes, "reporting", ReportingSource)


def test_command_prints_each_diagnostic_once_and_reports_critical_ones(cli):
    Path("net.yaml").write_text(dump_yaml(CONFIG))
    result = cli.run("train", "net.yaml", "--out", "run")
    for marker in ("info-marker", "warning-marker", "critical-marker"):
        assert result.stderr.count(marker) == result.output.count(marker) == 1
    assert "critical-marker" in Path("run/summary.json").read_text()
    assert "critical-marker" in Path("run/report.html").read_text()


@pytest.mark.parametrize("quiet", [True, False])
def test_python_issues_warnings_and_prints_notes_unless_quiet(tmp_path, capsys, quiet):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        minidl.train(CONFIG, tmp_path, quiet=quiet)
    test_warnings = [warning for warning in caught if "-marker" in str(warning.message)]
    assert [warning.message.diagnostic.code for warning in test_warnings] == ["test-warning", "test-critical"]
    assert {warning.filename for warning in test_warnings} == {__file__}
    stderr = capsys.readouterr().err
    assert stderr.count("-marker") == stderr.count("info-marker") == (0 if quiet else 1)
