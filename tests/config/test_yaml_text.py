import math

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from minidl.config import dump_yaml, load_config, to_plain_data
from minidl.config.section import Origin
from minidl.config.yaml_text import parse_yaml
from minidl.errors import ConfigError


def parse_text(text):
    return parse_yaml(text.encode(), Origin("text"))[0]


def test_scalars_follow_yaml_1_2():
    text = "[1e-3, 010, 0x10, -.inf, ~, true, yes, no, on, off, 3:4, 2001-02-30, '1', !!str 2]"
    strings = ["yes", "no", "on", "off", "3:4", "2001-02-30", "1", "2"]
    assert parse_text(text) == [1e-3, 10, 16, -math.inf, None, True, *strings]


def test_aliases_are_copies_and_own_keys_override_merged_keys():
    document = parse_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a")
    assert document == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}
    assert document["c"] is not document["a"]


STRINGS = st.text() | st.sampled_from(["1e3", "no", "010", "null", "", "0o7", ".5", "<<", "="])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | STRINGS,
    lambda inner: st.lists(inner) | st.dictionaries(STRINGS.filter(lambda key: key != "<<"), inner),
    max_leaves=8,
)


@given(VALUES)
def test_dumped_values_round_trip_in_yaml_1_1_and_1_2(value):
    text = dump_yaml({"data": value})
    assert to_plain_data(parse_text(text)) == yaml.safe_load(text) == {"data": value}


@pytest.mark.parametrize(
    "line",
    ["  - name:~row", "  -~name: row", "~~- name: row", "  - ~name: row", "  - name: row~", "  - name~: row"],
)
def test_no_break_space_is_reported_with_its_line(tmp_path, line):
    text = f"layers:  # a~comment\n{line}\n    type: data\n    size: 3\n"
    (tmp_path / "net.yaml").write_text(text.replace("~", "\u00a0"))
    with pytest.raises(ConfigError, match=r"net\.yaml:2: this line has a no-break space"):
        load_config(tmp_path / "net.yaml")


def test_no_break_space_inside_a_string_is_preserved(tmp_path):
    config = {"layers": [{"name": "row", "type": "data", "size": 3}], "data": {"target": "\u00a0a:\u00a0b"}}
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    assert load_config(tmp_path / "net.yaml").data == config["data"]
