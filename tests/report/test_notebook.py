from pathlib import Path

import nbformat
from nbclient import NotebookClient
from support.small_runs import read_log

import minidl


def test_example_notebook_runs_with_short_output(tmp_path, monkeypatch):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/notebook.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    monkeypatch.setenv("PYTHONPATH", str(Path(minidl.__file__).parents[1]))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # isolates it from the user's kernels and settings
        monkeypatch.setenv(name, str(tmp_path / name))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    def get_outputs(source_text):
        return next(cell.outputs for cell in cells if source_text in cell.source)

    assert float(get_outputs("classifier.score")[-1].data["text/plain"]) > 0.9
    assert "True" in get_outputs("minidl.load")[-1].data["text/plain"]
    summary = next(cell for cell in cells if cell.source == "model").outputs[0].data["text/html"]
    assert summary.count("<td>fc</td>") == 2 and "one of 3 models" in summary
    training, epochs = get_outputs("minidl.train"), len(read_log(tmp_path / "runs/wines"))
    (progress,) = (output.data["text/plain"] for output in training if output.output_type == "display_data")
    assert 1 < epochs < 200 and progress.split()[:2] == ["epoch", f"{epochs}/200"]
    lines = "".join(output.get("text", "") for output in training).splitlines()
    assert len(lines) <= 8 and lines[-1].endswith("report.html")
