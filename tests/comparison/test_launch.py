from pathlib import Path

import pytest

from lightning_wgt.comparison.launch import in_processes

SCRIPT = """
import pathlib, types, torch
def work(rank):
    own = types.SimpleNamespace(classes=2, ops=3)
    pathlib.Path(file).write_text(str(torch.ones(own.classes, own.ops).numel()))
"""


@pytest.mark.slow
def test_a_script_s_code_that_uses_torch_and_an_attribute_called_classes_reaches_the_ranks():
    names = {"__name__": "__main__", "file": str(Path("answer").absolute())}
    exec(SCRIPT, names)
    in_processes(1, names["work"])
    assert Path("answer").read_text() == "6"
