import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys
atexit.register(lambda: print("imported:", sorted({"torch", "lightning", "scipy"} & sys.modules.keys())))
from lightning_wgt.cli.main import main
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("--help", 0),
        ("compare --help", 0),
        ("compare --epsilon much", 2),
        ("compare --config demo --out out --arms magic", 2),
        ("synthesize --data scans --epsilon 0 --out out", 2),
        ("synthesize --data scans --epsilon 1 --out out --generator magic", 2),
        ("inspect --data scans --channels 2", 2),
        ("audit --confidence 2", 2),
    ],
)
def test_help_and_a_mistake_in_a_flag_import_neither_torch_nor_lightning(words, status):
    done = subprocess.run([sys.executable, "-c", SCRIPT, *words.split()], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "imported: []")
