"""The parser of a sweep's distributions."""

import pytest

from minidl import ConfigError
from minidl.config.overrides import Override
from minidl.config.search_space import Range, parse_search_space


def test_ranges_are_separated_from_plain_overrides():
    arguments = ["a=loguniform(1e-4, 1e-2)", "b=int(-1,3)", "c=3", 'd="log(x)"', "e=logint(8,64)"]
    expected = {
        "a": Range(1e-4, 1e-2, False, True),
        "b": Range(-1, 3, True, False),
        "e": Range(8, 64, True, True),
    }
    assert parse_search_space(arguments) == (expected, ["c=3", 'd="log(x)"'])


def test_each_choice_keeps_its_value_as_an_override():
    space, _ = parse_search_space(
        ['a=choice(16, 1e-5, relu, "16", null, true, [3,3], {type: sgd, lr: 1e-7})']
    )
    values = [Override.parse(f"a={text}").value for text in space["a"]]
    assert values == [16, 1e-5, "relu", "16", None, True, [3, 3], {"type": "sgd", "lr": 1e-7}]


@pytest.mark.parametrize(
    "text",
    [
        *("a=loguniform(0,1)", "a=uniform(2,1)", "a=uniform(1)", "a=uniform(0,.inf)", "a=uniform(0,.nan)"),
        *("a=int(1.5,3)", "a=uniform(0,1+1)", "a=choice()", "a=choice([)", "a=print(1)", "a=3"),
        "data.seed=int(0,9)",
    ],
)
def test_an_invalid_space_is_rejected(text):
    with pytest.raises(ConfigError):
        parse_search_space([text])
