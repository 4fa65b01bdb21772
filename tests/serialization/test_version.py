"""The version is written into ONNX files and keys the decode cache, so it must change with each release."""

import re
from pathlib import Path

import minidl
from minidl.serialization.migration import FORMAT_VERSION

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
# The first release that writes each model format. A new format needs a new entry, and so a new version.
FIRST_RELEASES = {1: "0.1.0", 2: "0.2.0", 3: "0.3.0"}


def parse_version(text):
    return tuple(map(int, text.split(".")))


def test_version_is_the_newest_heading_of_the_changelog():
    headings = re.findall(r"^## (.+)$", CHANGELOG, re.MULTILINE)
    assert headings[0] == minidl.__version__
    assert headings == sorted(set(headings), key=parse_version, reverse=True)


def test_model_format_is_announced_by_a_release_of_its_own():
    assert len(set(FIRST_RELEASES.values())) == FORMAT_VERSION
    release = FIRST_RELEASES[FORMAT_VERSION]
    assert parse_version(release) <= parse_version(minidl.__version__)
    section = CHANGELOG.partition(f"\n## {release}\n")[2].partition("\n## ")[0]
    assert f"format version {FORMAT_VERSION}" in section
