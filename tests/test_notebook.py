from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
SPEEDUP_CELL = """
import pytest
from tests import speedups
speedups.patch_slow_operations(pytest.MonkeyPatch())
report_stubs = speedups.enable_full_reports(False)
report_stubs.__enter__()"""
SERVER_CELLS = [
    """
import shutil, socket, httpx2
Path("pool").mkdir()
for path in data.paths[:2]:
    shutil.copy(path, "pool")
servers = [
    visionkit.serve("model.onnx", port=0),
    visionkit.review(unlabelled="pool", labels="labels.csv", port=0),
]""",
    """
for server in servers:
    assert "<title>" in httpx2.get(server.url, trust_env=False, timeout=120).text
    server.stop()
    socket.create_server(("127.0.0.1", httpx2.URL(server.url).port)).close()  # the port is free again
""",
]


def test_notebook_renders_results_and_runs_background_servers(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # ignore the user's kernels and profiles
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(ROOT / "docs" / "folder_to_export.ipynb", 4)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SPEEDUP_CELL))
    notebook.cells += map(nbformat.v4.new_code_cell, SERVER_CELLS)
    resources = {"metadata": {"path": tmp_path}}
    # The default `iopub_timeout` discards a cell's output after 4 seconds.
    NotebookClient(notebook, resources=resources, startup_timeout=240, iopub_timeout=120).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    cell_results = [output.data for output in outputs if output.output_type == "execute_result"]
    run, history, curves, validation_result, prediction = cell_results
    assert "95% confidence interval" in run["text/html"]
    assert "<th>val_loss</th>" in history["text/html"]
    assert "image/png" in curves
    assert "<th>accuracy</th>" in validation_result["text/html"]
    assert "label='ellipse'" in prediction["text/plain"]
