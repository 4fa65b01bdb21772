import pytest

from minidl.utils.formatting import format_duration, format_metric_name, format_metric_value, format_number


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (63041.2, "63,041"),
        (9999.6, "10,000"),
        (12.3456, "12.35"),
        (0.00042171, "0.0004217"),
        (-0.5, "-0.5"),
        (-0.0, "0"),
        (1e-12, "1e-12"),
    ],
)
def test_format_number(value, expected):
    assert format_number(value) == expected


def test_format_metric():
    assert format_metric_value("rmse", 63041.2) == "63,041"
    assert format_metric_value("species.accuracy", 0.5) == "50.00%"
    assert format_metric_name("tags.micro_f1") == "tags micro F1"


def test_format_duration():
    durations = [format_duration(seconds) for seconds in (0.00002, 1.14, 125, 5400)]
    assert durations == ["0.02 ms", "1.1 s", "2 min 5 s", "1 h 30 min"]
