"""The cost of importing this package beside that of importing Lightning, in fresh processes."""

import subprocess
import sys

TIMER = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"

if __name__ == "__main__":
    best = {"lightning": float("inf"), "lightning, lightning_wgt": float("inf")}
    for _ in range(3):
        for name in best:
            best[name] = min(best[name], float(subprocess.check_output([sys.executable, "-c", TIMER.format(name)])))
    for name, seconds in best.items():
        print(f"import {name:24} {seconds:.2f} s  {seconds / best['lightning']:.2f} ×")
