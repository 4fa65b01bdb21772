import runpy
from pathlib import Path


def test_reference_page_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs/write_reference.py"))
    expected = script["format_page"]()
    assert script["PAGE"].read_text(encoding="utf-8") == expected, "run python docs/write_reference.py"
