"""The example notebooks run in a real kernel, and show what their text says."""

import re

import nbformat
from nbclient import NotebookClient

from tests.support.outside import PROJECT


def run(name, folder):
    """The HTML that the cells show, and the text that they print."""
    notebook = nbformat.read(PROJECT / "examples" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    views = [output.data["text/html"] for output in outputs if output.output_type == "execute_result"]
    return views, "".join(output.text for output in outputs if output.get("name") == "stdout")


def test_first_steps(tmp_path):
    views, printed = run("first_steps", tmp_path)
    assert len(views) == 5 and all("<table" in view for view in views)
    assert "model keeps its task" in views[-1] and "<svg" in views[-1]
    guesses, labels = re.findall(r"\[.*\]", printed)
    assert guesses == labels


def test_each_way_rescues_the_model(tmp_path):
    views, printed = run("rescue_a_model", tmp_path)
    assert (
        "model is ruined" in views[0] and re.search(r"do the most harm.*?<code>(\w+)", views[0], re.S)[1] == "hidden_1"
    )
    assert re.search("Recovery by .*equalize", views[1])
    accuracy = {name: float(value) for name, value in re.findall(r"(\w+) +accuracy ([\d.]+)%", printed)}
    original = accuracy.pop("float")
    assert accuracy.pop("plain") < original - 10
    assert len(accuracy) == 4 and min(accuracy.values()) > original - 1, accuracy
