"""A comparison that is stopped leaves no rank running, and what it spent stays in the total ε."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support import COMMAND, bars, by_dp_accounting, write_folders

from lightning_wgt.cli.main import main
from lightning_wgt.comparison import out_folder, training
from lightning_wgt.privacy.accounting import gaussian_epsilon
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def running_in(group):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = file.read_text().rpartition(")")[2].split()[:3]
            found += [file.parent.name] if int(its_group) == group and state != "Z" else []
    return found


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
@pytest.mark.exhaustive
def test_ranks_end_when_their_parent_is_killed(tmp_path):
    def ledgers_with_steps():
        return sum(len(Ledger.copy_of(file).entries) > 0 for file in tmp_path.glob("out/private/*/ledgers/*/*.jsonl"))

    write_folders(tmp_path / "scans", bars((100, 100)))
    flags = '--epsilon 1 --arms dpsgd_wgt --accelerator cpu --recipes {"dpsgd_wgt":{"epochs":300}} --out ../out'
    # A shell's background job ignores SIGINT in this way, and so do its children.
    in_the_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*in_the_background, COMMAND, "compare", "--data", "../scans", *flags.split()]
    parent = subprocess.Popen(command, start_new_session=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        assert wait_until(lambda: ledgers_with_steps() == 2 or parent.poll() is not None, 120)
        assert len(running_in(parent.pid)) >= 3
        parent.kill()
        assert wait_until(lambda: not running_in(parent.pid), 10)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()
    assert len(out_folder.abandoned_attempts(tmp_path / "out")) == 1


@pytest.mark.slow
def test_an_arm_that_lost_its_checkpoint_counts_twice(tmp_path, monkeypatch, capsys):
    def stop(*args):
        raise KeyboardInterrupt

    write_folders(tmp_path / "scans", bars())
    flags = '--epsilon 1 --arms dpsgd --attack-seconds 0.1 --recipes {"dpsgd":{"epochs":2}} --out ../out'
    command = ["compare", "--data", "../scans", *flags.split()]
    with monkeypatch.context() as patch:
        patch.setattr(training, "_attack_batches_of_one", stop)
        assert main(command) == 130
    shutil.rmtree(next(tmp_path.glob("out/private/*/unfinished")))
    assert main([*command, "--resume"]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    first, second = map(Ledger.copy_of, tmp_path.glob("out/private/*/ledgers/*/*.jsonl"))
    both = by_dp_accounting(Counter(event for _, event in first.entries + second.entries))
    assert 1.3 < both <= results["total_epsilon"] < both + 0.03
    assert (results["runs"][0]["epsilon"], results["abandoned_attempts"]) == (1, 1)
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "The total includes 1 abandoned attempt " in text


def test_attempts_add_up_at_each_site_and_one_without_steps_is_free(tmp_path):
    for attempt, steps_of_ranks in {"a": (3, 2), "b": (1, 4), "c": (0, 0), "d": (2,)}.items():
        for rank, steps in enumerate(steps_of_ranks):
            ledger = Ledger(Budget(1, 1e-5), tmp_path / f"private/run/ledgers/{attempt}/{attempt}.rank{rank}.jsonl")
            for _ in range(steps):
                ledger.record("step", GaussianEvent(10))
    assert len(out_folder.abandoned_attempts(tmp_path)) == 3
    at_the_second_site = gaussian_epsilon((2 + 4 + 2) ** 0.5 / 10, 1e-5)
    assert at_the_second_site <= out_folder.epsilon_spent_in(tmp_path, 1e-5) < at_the_second_site + 0.01
