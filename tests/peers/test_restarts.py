"""Whatever ends a site's process, the same script goes on with the same model and the same budget."""

import atexit
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from support import Net, assert_all_refused, at_sites, bars, flat, kill_once, loader, points, roster_of, trainer

from lightning_wgt import Cohort, ImageDataModule, PEDataModule, WGTStrategy
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.wgt.strategy import rejoining

pytestmark = pytest.mark.slow


def ledgers():
    return [Ledger.copy_of(file) for file in sorted(Path().glob("site*/privacy_ledgers/*.jsonl"))]


def script(rank, sites, *, at_step=None, at_the_end=None, saves_every=None, pooled=False):
    """It gives no ckpt_path, like the script in the manual."""
    rejoining._SECONDS_TO_FIND_PEERS_AFTER_THE_END, steps = 1, []

    class Disturbed(Net):
        def on_train_batch_start(self, *args):
            steps.extend([self.global_step] * (self.logger is None))  # The trial on a made-up batch has a logger.
            if at_step and self.global_step == 25:
                at_step(rank)

        def on_train_end(self):
            if at_the_end:
                at_the_end(rank)

    module, private = Disturbed(), DPSGD(4.0, pooled=pooled, cohort="../cohort")
    callbacks = [private, EMAWeightAveraging(decay=0.9)]
    callbacks += [ModelCheckpoint(every_n_train_steps=saves_every)] if saves_every else []
    fitting = trainer(
        strategy=WGTStrategy(sites=sites[rank]),
        max_steps=30,
        callbacks=callbacks,
        enable_checkpointing=bool(saves_every),
    )
    fitting.fit(module, loader(points(200, rank), 20))
    fitting.save_checkpoint("model.ckpt")
    return steps, flat(module), private.statement


@pytest.fixture
def sites(tmp_path):
    """Every test ends with one plan spent, in one ledger at each site."""
    cohort = Cohort.create("cohort", 4)
    yield roster_of(tmp_path, (True, False))
    assert [len(ledger.entries) for ledger in ledgers()] in ([31, 31], [31, 30], [30, 31])
    assert len(entries_of(cohort)) == 1
    assert not list(Path().rglob("*.unfinished"))


def stop(rank):
    raise SystemExit


def test_all_sites_die_and_go_on_from_their_checkpoint(sites):
    stopped = at_sites(2, partial(script, at_step=stop, saves_every=10), sites, may_fail=True)
    assert any("in stop" in site.trace for site in stopped), [site.trace for site in stopped]
    for steps, _, _ in at_sites(2, script, sites):  # Its callbacks may have changed.
        assert steps == [20, 21, 22, 23, 24]


def failing_after_the_fit(rank, sites):
    script(rank, sites)
    raise KeyError


def ending_as_python_does(rank, sites):
    result = script(rank, sites)
    vars(sys).pop("last_value", None)
    atexit._run_exitfuncs()
    return result


def test_scripts_that_die_after_their_fit_get_its_model_again_until_one_ends_well(sites):
    at_sites(2, failing_after_the_fit, sites, may_fail=True)
    assert [steps for steps, _, _ in at_sites(2, ending_as_python_does, sites)] == [[], []]
    assert not list(Path().rglob("wgt_sites"))


def kill_the_second(rank):
    if rank:
        kill_once()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_site_that_is_killed_after_its_last_step_ends_with_the_final_model(sites, pooled):
    first, second = at_sites(2, partial(script, at_the_end=kill_the_second, pooled=pooled), sites)
    assert (len(first[0]), second[0], first[2]) == (30, [], second[2])
    assert np.array_equal(first[1], second[1])
    assert Path("site1/model.ckpt").exists()


def fail_once(rank):
    if rank and not Path("failed").exists():
        Path("failed").touch()
        raise KeyError("a patient's name")


def started_again_after_an_error(rank, sites):
    try:
        return script(rank, sites, at_step=fail_once)
    except KeyError:
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_others_wait_for_a_site_whose_own_code_failed(sites):
    first, second = at_sites(2, started_again_after_an_error, sites)
    assert (first[0][:26], second[0][0]) == (list(range(26)), 25)
    assert np.array_equal(first[1], second[1])


def killed_at_a_write(rank, sites, writes):
    """Every write ends in an fsync. Each start of the script dies at the next of this site's numbers."""
    fsync, starts = os.fsync, len(list(Path().glob("start*")))
    Path(f"start{starts}").touch()
    left = iter(range([*writes[rank], 10**6][min(starts, len(writes[rank]))]))

    def counting(descriptor):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = counting
    return script(rank, sites, pooled=writes[2])


@pytest.mark.parametrize("seed", range(2))
def test_kills_at_random_writes_leave_one_budget_and_one_model(tmp_path, seed):
    cohort, chance = Cohort.create("cohort", 4), random.Random(seed)
    writes = [[chance.randrange(15), chance.randrange(60)], [chance.randrange(100)], bool(seed)]
    first, second = at_sites(2, killed_at_a_write, roster_of(tmp_path, (True, False)), writes)
    assert np.array_equal(first[1], second[1])
    assert first[0][-1] >= 25
    assert len(list(Path().glob("site*/start*"))) == 5
    spent = [ledger.spent for ledger in ledgers() if ledger.entries]
    assert (len(spent), max(spent) <= 4, len(entries_of(cohort))) == (2, True, 1)


def with_a_range(rank, sites, synthetic):
    options = {"intensity_range": (0, 1) if rank else None}
    data = PEDataModule(bars(), 1.0, sites=sites[rank], **options) if synthetic else ImageDataModule(bars(), **options)
    trainer(strategy=WGTStrategy(sites=sites[rank]), max_steps=1).fit(Classifier(), data)


@pytest.mark.parametrize("synthetic", [False, True])
def test_sites_with_other_intensity_ranges_are_told_so(tmp_path, synthetic):
    results = at_sites(2, with_a_range, roster_of(tmp_path, (True, False)), synthetic, may_fail=True)
    assert_all_refused(results, "intensity_range=")
    assert not list(Path().rglob("*.jsonl"))
