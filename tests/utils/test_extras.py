import pytest

from minidl.utils.extras import import_extra


@pytest.mark.parametrize(("setting", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_disabled_before_the_import(tmp_path, monkeypatch, setting, expected):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if setting:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    module_name = f"library{expected}"
    (tmp_path / f"{module_name}.py").write_text("import os; setting = os.environ['ORT_DISABLE_TELEMETRY']")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_extra(module_name, "onnx", "A test").setting == expected
