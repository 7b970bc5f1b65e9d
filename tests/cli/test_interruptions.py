"""Whatever stops `synthesize`, and whenever, there is a whole release or none, and one budget is spent."""

import contextlib
import errno
import itertools
import json
import os
import signal

import pytest
from support import bars, on_ranks, write_folders

from lightning_wgt import Release, UsageError
from lightning_wgt.cli.main import main
from lightning_wgt.privacy.accounting import epsilon_of
from lightning_wgt.privacy.events import Budget, event_from_json

ROUNDS = 2


@pytest.fixture
def scans(tmp_path):
    return write_folders(tmp_path / "scans", bars((10, 10)))


def command(rank, scans, out, fault=None, at=None):
    """Every write ends in an fsync, so the fault strikes at the one numbered `at`."""
    fsync, calls = os.fsync, itertools.count()

    def failing(descriptor):
        if next(calls) == at:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt if fault == "ctrl-c" else OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        flags = f"--epsilon 1 --votes counts --rounds {ROUNDS} --images 4".split()
        return main(["synthesize", "--data", str(scans), "--out", str(out), *flags])


def entries(ledger):
    return [json.loads(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []


@pytest.mark.parametrize(("fault", "out_exists"), [("kill", True), ("ctrl-c", False), ("full disk", True)])
def test_a_fault_at_every_write(scans, tmp_path, fault, out_exists):
    for at in itertools.count():
        out = tmp_path / f"out{at}"
        if out_exists:
            out.mkdir()
        if fault == "kill":
            (status,) = on_ranks(1, command, scans, out, fault, at, may_fail=True)
        else:
            status = command(0, scans, out, fault, at)
        if status == 0:
            break
        assert status == {"kill": "no result", "ctrl-c": 130, "full disk": 2}[fault]
        spent = entries(out.with_name(f"{out.name}.private-work") / "ledger.jsonl")
        with contextlib.suppress(UsageError):
            Release.load(out)
            assert command(0, scans, out) == 2
            continue
        assert not (out / "release.json").exists()
        assert command(0, scans, out) == 0
        header, *events = entries(out / "ledger.jsonl")
        assert len(spent) < 2 or header["id"] == spent[0]["id"]
        assert len(events) == ROUNDS + 1
        tally = {event_from_json(events[0]["event"]): 1, event_from_json(events[1]["event"]): ROUNDS}
        assert epsilon_of(tally, Budget(1, 1e-5)) <= 1
    assert at > 15


def counting_noise(rank, scans, out):
    from lightning_wgt.privacy.noise import NoiseSource

    draws, normal = [], NoiseSource.normal
    NoiseSource.normal = lambda *args: draws.append(1) or normal(*args)
    return command(rank, scans, out), len(draws)


def test_of_two_runs_on_one_folder_only_one_spends(scans, tmp_path):
    results = on_ranks(2, counting_noise, scans, tmp_path / "out")
    assert sorted(draws for _, draws in results) == [0, ROUNDS + 1]
    assert 0 in [status for status, _ in results]
    assert len(Release.load(tmp_path / "out")) == 4
