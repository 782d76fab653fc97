import re

import pytest
from helpers import ROOT

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
pytestmark = [pytest.mark.extras, pytest.mark.processes]


def test_the_notebook_runs_at_a_tiny_size(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOCHAT_TINY", "1")
    notebook = nbformat.read(ROOT / "examples/colab.ipynb", 4)
    nbformat.validate(notebook)
    nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"^(\d\.\d+) bits per byte", text, re.MULTILINE)[1]) < 6
    assert "'role': 'assistant'" in text and "model.safetensors" in text
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    assert (tmp_path / "runs/sweep/results.csv").read_text().count("finished") == 6
