"""The time that importing this package and starting its command take, beside importing Lightning, in new processes."""

import subprocess
import sys
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("lightning-wgt")
CASES = {
    **{f"import {names}": [sys.executable, "-c", f"import {names}"] for names in
       ("lightning", "lightning, lightning_wgt", "lightning_wgt")},
    **{f"lightning-wgt {words}": [COMMAND, *words.split()] for words in
       ("--help", "compare --help", "compare --epsilon much")},
}  # fmt: skip

if __name__ == "__main__":
    best = dict.fromkeys(CASES, float("inf"))
    for _ in range(3):
        for name, command in CASES.items():
            start = time.perf_counter()
            assert subprocess.run(command, capture_output=True).returncode in (0, 2)
            best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        print(f"{name:38} {seconds:5.2f} s  {seconds / best['import lightning']:.2f} ×")
