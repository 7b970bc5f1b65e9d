"""Whatever stops `synthesize`, and whenever, there is a whole release or none, and one budget is spent."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal

import pytest
from support import bars, first_always, on_ranks, write_folders

from lightning_wgt import Cohort, Release, UsageError
from lightning_wgt.cli.main import main
from lightning_wgt.data.reading import Reader
from lightning_wgt.privacy.accounting import epsilon_of
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.events import Budget, event_from_json
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource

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


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "out_exists"), first_always(("kill", True), ("ctrl-c", False), ("full disk", True)))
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
    draws, normal = [], NoiseSource.normal
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NoiseSource, "normal", lambda *args: draws.append(1) or normal(*args))
        return command(rank, scans, out), len(draws)


@pytest.mark.slow
def test_of_two_runs_on_one_folder_only_one_spends(scans, tmp_path):
    assert sorted(on_ranks(2, counting_noise, scans, tmp_path / "out")) == [(0, ROUNDS + 1), (2, 0)]
    assert len(Release.load(tmp_path / "out")) == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cwd", "out", "out.private-review", "scans"]


def test_a_second_run_is_refused_at_every_write_and_deletion_of_the_first(scans, tmp_path, monkeypatch):
    seconds = []

    def after_a_second_run(function):
        def interrupted(*args, **kwargs):
            if None not in seconds and (tmp_path / "out.private-work").exists():
                seconds.append(None)
                seconds[-1] = counting_noise(1, scans, tmp_path / "out")
            return function(*args, **kwargs)

        return interrupted

    for name in ("fsync", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, after_a_second_run(getattr(os, name)))
    assert command(0, scans, tmp_path / "out") == 0
    assert len(seconds) > 25
    assert set(seconds) == {(2, 0)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cwd", "out", "out.private-review", "scans"]


@pytest.mark.slow
def test_a_run_that_another_overtakes_while_it_reads_spends_nothing(scans, tmp_path, monkeypatch):
    def read_slowly(*args):
        monkeypatch.setattr(Reader, "read", read)
        assert on_ranks(1, command, scans, tmp_path / "out") == [0]
        return read(*args)

    read = Reader.read
    monkeypatch.setattr(Reader, "read", read_slowly)
    assert counting_noise(0, scans, tmp_path / "out") == (2, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cwd", "out", "out.private-review", "scans"]


@pytest.mark.slow
def test_a_copied_work_folder_gives_no_second_release_on_one_entry(scans, monkeypatch, capsys):
    def synthesize(out):
        return main(f"synthesize --data {scans} --out {out} --epsilon 1 --images 4 --cohort cohort".split())

    def interrupted(*args):
        record(*args)
        raise KeyboardInterrupt

    cohort, record = Cohort.create("cohort", 5), Ledger.record
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", interrupted)
        assert synthesize("first") == 130
    shutil.copytree("first.private-work", "second.private-work")
    assert (synthesize("second"), synthesize("first"), len(entries_of(cohort))) == (0, 2, 1)
    assert "a copy or a backup" in capsys.readouterr().err
