"""Whatever stops `compare`, the same command goes on from the last checkpoint, on the same ledger."""

import errno
import json
import os
import random
import signal
import stat
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import PROCESSES, bars, first_always, on_ranks, steps_in, without_the_check_of_opacus, write_folders

from lightning_wgt import Cohort
from lightning_wgt.callbacks import Leakage
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import launch, training
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger


@pytest.fixture(autouse=True)
def cohort():
    write_folders("scans", bars((60, 60)))
    return Cohort.create("cohort", 4)


def words(arm):
    recipes = json.dumps({arm: {"epochs": 10}})
    flags = f"--data scans --out out --epsilon 4 --cohort cohort --arms {arm} --model lenet --attack-seconds 0.01"
    return ["compare", *flags.split(), "--accelerator", "cpu", "--pixel-cache", "off", "--recipes", recipes]


def assert_one_plan_and_a_model(cohort):
    results = json.loads(Path("out/results.json").read_text())
    assert (results["total_epsilon"], results["abandoned_attempts"], len(entries_of(cohort))) == (4, 0, 1)
    assert len(list(Path("out/models").glob("*/weights.safetensors"))) == 1
    assert not list(Path("out").glob("private/*/unfinished"))
    return results["runs"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [(Leakage, "on_train_end", OSError(errno.ENOSPC, "Full")), (training, "_attack_batches_of_one", KeyboardInterrupt)],
)
def test_the_model_is_stored_before_the_attacks(cohort, monkeypatch, owner, method, fault):
    def fail(*args):
        raise fault

    monkeypatch.setattr(training, "_ATTACKED_STEP", 1)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        assert main(words("dpsgd")) in (2, 130)
    stored = load_file(next(Path("out").glob("private/*/weights.safetensors")))
    assert main([*words("dpsgd"), "--epsilon", "0.5"]) == 2, "another command needs --resume"
    assert main(words("dpsgd")) == 0
    assert assert_one_plan_and_a_model(cohort)["leakage"]["membership"]["auc"] > 0
    published = load_file(next(Path("out/models").glob("*/weights.safetensors")))
    assert all(torch.equal(published[name], weights) for name, weights in stored.items())
    assert main(words("dpsgd")) == 2, "a comparison that has ended is not overwritten"
    for path in [*Path("out").rglob("*"), *Path("cohort").iterdir(), Path("cohort")]:
        is_open = stat.S_IMODE(path.stat().st_mode) & 0o044
        assert bool(is_open) == ("models" in path.parts) or (path.is_dir() and "private" in path.parent.parts), path


def killed_at_a_write(rank, arm, count):
    """Every write ends in an fsync."""
    fsync, left, training._ATTACKED_STEP = os.fsync, iter(range(count)), 1

    def counting(descriptor):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = counting
    without_the_check_of_opacus(setattr)
    del os.environ["LOCAL_RANK"]
    return main(words(arm))


@pytest.mark.slow
@pytest.mark.parametrize("arm", first_always("dpsgd", "opacus"))
def test_an_arm_in_one_process_is_killed_at_random_writes(cohort, arm):
    chance = random.Random(arm)
    for count in (chance.randrange(4, 12), chance.randrange(12, 30), chance.randrange(12, 30)):
        assert on_ranks(1, killed_at_a_write, arm, count, may_fail=True) == ["no result"]
    assert on_ranks(1, killed_at_a_write, arm, 10**6) == [0]
    (ledger,) = (own for own in map(Ledger.copy_of, Path("out").rglob("*.jsonl")) if own.entries)
    assert len(steps_in(ledger)) - assert_one_plan_and_a_model(cohort)["recipe"]["steps"] <= 3


def in_its_own_group(arm):
    """The ranks are forked from here, since a fork server of this process would import torch once more."""
    os.setpgid(0, 0)
    start = launch.start_processes
    launch.start_processes = lambda *args, **options: start(*args, **options | {"start_method": "fork"})
    main(words(arm))


@pytest.mark.slow
@pytest.mark.parametrize("arm", first_always("dpsgd_wgt", "dpsgd_pooled"))
def test_an_arm_of_several_processes_is_killed_at_a_random_step(cohort, arm):
    def entries():
        return max((len(file.read_bytes().splitlines()) for file in Path("out").rglob("*.jsonl")), default=0)

    moment, command = random.Random(arm).randrange(4, 16), PROCESSES.Process(target=in_its_own_group, args=(arm,))
    command.start()
    while command.is_alive() and entries() < moment:
        time.sleep(0.01)
    os.killpg(command.pid, signal.SIGKILL)
    command.join()
    assert main(words(arm)) == 0
    steps = max(len(steps_in(Ledger.copy_of(file))) for file in Path("out").rglob("*.jsonl"))
    assert steps - assert_one_plan_and_a_model(cohort)["recipe"]["steps"] <= 2
    assert len(list(Path("out").rglob("*.jsonl"))) == 2


@pytest.mark.parametrize("obstacle", ["out/models", "out/private", "out/report.html/a file"])
def test_an_output_folder_that_cannot_take_the_results_costs_nothing(cohort, obstacle, capsys):
    Path(obstacle).parent.mkdir(parents=True)
    Path(obstacle).touch()
    assert (main(words("dpsgd")), cohort.spent) == (2, 0)
    assert "is in the way" in capsys.readouterr().err
