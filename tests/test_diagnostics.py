import pytest

from minidl.diagnostics import (
    DiagnosticWarning,
    collect_diagnostics,
    report_critical,
    report_info,
    report_warning,
)


def report_each_severity():
    report_info("first", "a decision")
    report_warning("second", "a row was left out", "data.csv:3")
    report_critical("third", "data leakage")


def test_default_handler_warns_at_the_callers_line():
    with pytest.warns(DiagnosticWarning) as caught:
        report_each_severity()
    assert [warning.message.diagnostic.code for warning in caught] == ["second", "third"]
    assert str(caught[0].message) == "data.csv:3: a row was left out"
    assert caught[0].filename == __file__


@pytest.mark.parametrize("propagate", [False, True])
def test_collector_receives_each_diagnostic_once(propagate):
    with collect_diagnostics() as outer, collect_diagnostics(propagate) as inner:
        report_each_severity()
        report_each_severity()
    assert [diagnostic.code for diagnostic in inner] == ["first", "second", "third"]
    assert outer == (inner if propagate else [])
