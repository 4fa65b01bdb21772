import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.config import load_config
from minidl.errors import ConfigError


def expand_option(text, option="size", **arguments):
    """Return the value that `text` has as an option of a layer in a block."""
    blocks = {"unit": {"layers": [{"type": "fc", option: text}]}}
    layers = [{"type": "data", "size": 4}, {"block": "unit", **arguments}]
    return load_config({"blocks": blocks, "layers": layers}).layers[-1].get(option)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$a * 4", 24),
        ("4*$a", 24),
        ("($a - 1) // 2", 2),
        ("$a / 2", 3),
        ("$a * 1.5", 9),
        ("$a / 4", 1.5),
        ("2 ** $a % 5", 4),
        ("-$a * 1e-1 < 0", True),
        (["$a + 1", "$a"], [7, 6]),
    ],
)
def test_expression_has_its_value_and_type(text, expected):
    assert repr(expand_option(text, a=6)) == repr(expected)


@given(st.integers(-99, 99), st.integers(1, 99))
def test_precedence_and_negative_arguments_match_python(a, b):
    assert expand_option("$a ** 2 - $a // $b * ($b + $a % 3)", a=a, b=b) == a**2 - a // b * (b + a % 3)


def test_nested_blocks_conditions_and_formulas_take_arguments(tmp_path):
    (tmp_path / "net.yaml").write_text("""
blocks:
  inner:
    layers:
      - {type: fc, size: $width + 1}
      - {type: expression, formula: "x * $width", when: $width > 4}
  outer:
    layers: [{block: inner, width: $width * 2}]
layers: [{type: data, size: 4}, {block: outer, width: 2}, {block: outer, width: 3}]
""")
    layers = load_config(tmp_path / "net.yaml").layers[1:]
    assert [layer.get("size", layer.get("formula")) for layer in layers] == [5, 7, "x * (6)"]


@pytest.mark.parametrize("text", ["costs $5 in all", "__import__('os').getpid() + $a"])
def test_other_text_stays_literal(text):
    assert expand_option(text) == text


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [
        ("$a * 2", "relu", r"\$a must be a number"),
        ("$a * 2", True, r"\$a must be a number"),
        ("4 // $a", 0, "divides by zero"),
        ("$a ** $a ** $a", 99, "not a real number"),
        ("$a ** 0.5", -1, "not a real number"),
        ("$a *", 1, "expected numbers"),
        ("$a (2)", 1, "expected numbers"),
        ("$a << 99", 1, "expected numbers"),
        ("$a" + " + 1" * 100, 1, "limit is 200"),
        ("$a * $b", 1, "'b' needs a value"),
    ],
)
def test_invalid_expression_is_a_config_error(text, value, message):
    with pytest.raises(ConfigError, match=message):
        expand_option(text, a=value)
