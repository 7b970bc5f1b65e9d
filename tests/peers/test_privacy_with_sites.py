"""DP-SGD and Private Evolution between real processes over TLS, with and without pooled noise."""

import math
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import (
    Net,
    accuracy,
    assert_all_refused,
    assert_noise_level,
    at_sites,
    bars,
    by_dp_accounting,
    flat,
    kill_once,
    loader,
    points,
    roster_of,
    trainer,
    weights_of,
)
from torch import nn

from lightning_wgt import Cohort, ImageDataModule, PEDataModule, Release, Sites, UsageError, WGTStrategy
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.models import Classifier
from lightning_wgt.peers.roster import Roster
from lightning_wgt.peers.site_group import SiteGroup
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.synthesis.private.site import Site
from lightning_wgt.synthesis.release.release import ledger_of as ledger_text_of

pytestmark = pytest.mark.slow
SIZES = [120, 60, 20]


def ledger_of(rank, pattern="privacy_ledgers/*.jsonl"):
    (file,) = Path(f"site{rank}").glob(pattern)
    return Ledger.copy_of(file)


class Constant(L.LightningModule):
    """Every record's gradient is 1 in the first entry and 0 in all others, which then show the noise."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(4001))

    def training_step(self, batch, batch_idx):
        return self.weights[0] + 0 * batch[0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def pooled_steps(rank, sites, devices):
    module, private = Constant(), DPSGD(4.0, pooled=True, public_size=SIZES[rank])
    strategy = WGTStrategy(sites=sites[rank], start_method="fork")
    trainer(strategy=strategy, devices=devices, max_epochs=4, callbacks=[private]).fit(
        module, loader(points(SIZES[rank]), 20 // devices)
    )
    return flat(module), private.statement, private.spent


@pytest.mark.parametrize(("count", "devices"), [(3, 1), (2, 2)])
def test_pooled_steps_have_the_mean_and_the_noise_that_the_ledgers_say(tmp_path, count, devices):
    results = at_sites(count, pooled_steps, roster_of(tmp_path, (True, False, False)[:count]), devices)
    (weights, statement, spent), units = results[0], sum(SIZES[:count])
    assert all(np.array_equal(weights, other[0]) for other in results)
    tallies = [Counter(event for _, event in ledger_of(rank).entries) for rank in range(count)]
    assert all(tally == tallies[0] for tally in tallies)
    ((event, draws),) = tallies[0].items()
    assert (event.sampling_rate, draws) == (
        pytest.approx(20 * count / units / devices),
        4 * math.ceil(units / 20 / count) * devices,
    )
    assert 3.9 < by_dp_accounting(tallies[0]) <= 4.0
    assert spent == pytest.approx(4.0, abs=0.02)
    assert_noise_level(weights[1:], event.noise_multiplier * math.sqrt(draws * count / (count - 1)) / (20 * count))
    assert -weights[0] == pytest.approx(draws / devices, rel=0.25)
    assert ("trusts the other sites: it holds if at most 1 of them" if count == 3 else "none need trust") in statement


def private_fit(rank, sites, pooled, victim=None, epochs=6, **options):
    class Interrupting(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if rank == victim and trainer.global_step == 14:
                kill_once()

        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop |= trainer.current_epoch + 1 >= epochs

    module = Net(optimizer=partial(torch.optim.SGD, lr=0.5))
    private = DPSGD(8.0, pooled=pooled, public_size=2 * SIZES[rank], **options)
    callbacks = [private, Interrupting(), ModelCheckpoint("checkpoints", save_last=True)]
    fitting = trainer(
        strategy=WGTStrategy(sites=sites[rank]), max_epochs=6, callbacks=callbacks, enable_checkpointing=True
    )
    fitting.fit(module, loader(points(2 * SIZES[rank], rank), 40), ckpt_path="last")
    return fitting.global_step, accuracy(module, points(500, 9)), private.statement


@pytest.mark.parametrize(("pooled", "planned"), [(False, 36), (True, 24)])
def test_steps_that_a_restart_undoes_still_count(tmp_path, pooled, planned):
    results = at_sites(3, private_fit, roster_of(tmp_path), pooled, 1)
    entries = [len(ledger_of(rank).entries) for rank in range(3)]
    assert max(entries) == planned
    assert all(ledger_of(rank).spent <= 8 for rank in range(3))
    for steps, score, statement in results:
        assert planned - 4 <= steps <= planned - 2
        assert score > 0.6
        assert ("pooled" in statement) == pooled
        assert "weaker for a person who is at several" in statement


def test_the_sites_that_are_left_keep_their_ledgers_and_add_more_noise(tmp_path):
    sites = roster_of(tmp_path)
    cohort = Cohort.create(tmp_path / "cohort", 8.1)
    at_sites(3, partial(private_fit, epochs=2, cohort=cohort), sites, True)
    Path("site0").rename("gone")
    Path("site2").rename("site0")
    Roster(sites[0]._roster.cards[1:]).save(tmp_path / "two.json")
    fewer = [Sites(tmp_path / "two.json", tmp_path / name, accept_new_roster=True) for name in "CB"]
    results = at_sites(2, partial(as_before, cohort=cohort), fewer)
    for rank, (steps, _, statement) in enumerate(results):
        assert steps == len(ledger_of(rank).entries) == 24
        assert [terms.honest for terms in ledger_of(rank).terms] == [2, 1]
        assert all(words in statement for words in ("3 sites: A, B, C", "2 sites: B, C", "roster changed"))
    assert len(entries_of(cohort)) == 1


def as_before(rank, sites, **options):
    return private_fit(2 - rank, {2 - rank: sites[rank]}, True, ledger_dir="privacy_ledgers", **options)


def broken_off(rank, sites, epochs):
    class Failing(Net):
        def on_train_epoch_end(self):
            raise RuntimeError

    fitting = trainer(
        strategy=WGTStrategy(sites=sites[rank]), max_epochs=epochs, callbacks=[DPSGD(8.0, public_size=120)]
    )
    fitting.fit(Failing(), loader(points(SIZES[rank]), 20))


def test_no_peer_gets_a_new_budget_by_breaking_a_run_off(tmp_path):
    sites = roster_of(tmp_path, (True, False))
    at_sites(2, broken_off, sites, 3, may_fail=True)
    at_sites(2, broken_off, sites, 3, may_fail=True)
    assert len(ledger_of(0).entries) == 12
    next(Path("site1").glob("privacy_ledgers/*.unfinished")).unlink()
    for rank in (0, 1):
        shutil.rmtree(f"site{rank}/wgt_sites")
    assert_all_refused(
        at_sites(2, broken_off, sites, 3, may_fail=True)[:1], "cannot go on with its ledger", "ledger_dir"
    )
    assert len(ledger_of(0).entries) == 12


def killed_at_the_end(rank, sites, epochs, devices=1):
    class Dying(Net):
        def on_train_epoch_end(self):
            if rank == 0 and self.current_epoch == epochs - 1:
                kill_once()

    private, own = DPSGD(1.0 + rank, public_size=60), devices if rank else 1
    callbacks = [private, ModelCheckpoint("checkpoints", save_last=True)]
    strategy = WGTStrategy(sites=sites[rank], start_method="fork")
    fitting = trainer(strategy=strategy, devices=own, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=True)
    fitting.fit(Dying(), loader(points(60, rank), 20 // own))
    return private.statement


def test_a_restart_that_finds_the_budget_spent_ends_with_the_last_step_s_model(tmp_path):
    at_sites(2, killed_at_the_end, roster_of(tmp_path, (True, False)), 1)
    assert len(ledger_of(0).entries) == 3


def test_unlike_sites_end_together_and_state_the_weakest_guarantee(tmp_path):
    statements = at_sites(2, killed_at_the_end, roster_of(tmp_path, (True, False)), 2, 2)
    assert all("(ε = 2, δ = 1e-05)" in statement for statement in statements)
    assert [len(ledger_of(rank).entries) for rank in range(2)] == [6, 12]


def forging(rank, sites, forged):
    public_facts = Site.public_facts
    Site.public_facts = lambda site: public_facts(site) | {"inferred": ["size"]}
    if rank == 0:
        guarantee = Site.guarantee
        Site.guarantee = lambda *facts: guarantee(*facts) | forged
        Ledger.public_text = lambda ledger: ledger._header_line()
    return evolve(rank, sites, False)


def test_a_site_keeps_no_release_that_misstates_its_guarantee(tmp_path):
    results = at_sites(2, forging, roster_of(tmp_path, (True, False)), {"unit": "patient"}, may_fail=True)
    assert_all_refused(results[1:], "misstates its guarantee (unit)")
    assert not list(Path("site1").rglob("release.json"))


def test_a_site_writes_the_ledger_and_the_inferred_settings_from_its_own_records(tmp_path):
    at_sites(2, forging, roster_of(tmp_path, (True, False)), {"inferred": ["classes"]})
    forged, own = (Release.load(f"site{rank}/cache/site{rank}/release") for rank in range(2))
    assert own._facts["inferred"] == ["size"]
    assert own._ledger.splitlines()[:1] == forged._ledger.splitlines()
    assert ledger_of(1, "cache/*/release/*.jsonl").entries == ledger_of(1, "cache/*/*.jsonl").entries != []


def pretrained_on_patients(rank, sites, weights, grouped):
    images = bars((60 * (rank + 1),) * 2, seed=rank)
    groups = np.arange(len(images)) // 2 if grouped[rank] else None
    module, private = Classifier("test_resnet", pretrained=weights), DPSGD(8.0, pooled=True, groups=groups)
    total = SiteGroup.masked_total

    def killed_among_the_statistics(group, share, context, *more):
        if rank == 1 and "covariance" in context:
            kill_once()
        return total(group, share, context, *more)

    SiteGroup.masked_total = killed_among_the_statistics
    data = ImageDataModule(images, 30, val_fraction=0, test_fraction=0)
    trainer(strategy=WGTStrategy(sites=sites[rank]), max_epochs=5, callbacks=[private]).fit(module, data)
    return accuracy(module, bars((50, 50), seed=9)), private.statement


def test_patients_and_a_pretrained_head_s_statistics_are_pooled_too(tmp_path):
    run = roster_of(tmp_path), weights_of("test_resnet", tmp_path)
    refused = at_sites(3, pretrained_on_patients, *run, (True, True, False), may_fail=True)
    assert_all_refused(refused, "settings for pooled noise")
    for rank in range(3):
        shutil.rmtree(f"site{rank}/privacy_ledgers")
    for rank, (score, statement) in enumerate(at_sites(3, pretrained_on_patients, *run, (True,) * 3)):
        assert score > 0.85
        assert "all images of one patient" in statement
        names = Counter(name for name, _ in ledger_of(rank).entries)
        assert set((names - Counter(step=99)).values()) == {1}
        assert {"size", "class sizes", "feature mean", "feature covariance", "calibration: thresholds 5"} < set(names)
    assert Path("site1/killed").exists()


def evolve(rank, sites, pooled, victim=None, *, in_a_fit=False):
    counts = [0, 0, 0]
    counts[rank] = 150
    data = PEDataModule(
        bars(counts, seed=rank), 6.0, sites=sites[rank], pooled=pooled, cache_dir="cache", method={"images": 300}
    )
    record = Ledger.record

    def killed_after_an_answer(ledger, *entry):
        record(ledger, *entry)
        if rank == victim and len(ledger.entries) == 3:
            kill_once()

    Ledger.record = killed_after_an_answer
    if not in_a_fit:
        return data.release._pixels.sum(), data.release.statement
    module = Classifier()
    trainer(strategy=WGTStrategy(sites=sites[rank]), max_epochs=6).fit(module, data)
    return data.release._pixels.sum(), data.release.statement, accuracy(module, bars((30, 30, 30), seed=9))


@pytest.mark.parametrize(("pooled", "victim"), [(False, 2), (True, 0)])
def test_sites_with_one_class_each_evolve_one_release_despite_a_kill(tmp_path, pooled, victim):
    sites = roster_of(tmp_path, (False, True, False))
    results = at_sites(3, partial(evolve, in_a_fit=True), sites, pooled, victim)
    pixels, statement, score = results[0]
    assert all(result[:2] == (pixels, statement) for result in results)
    assert score > 0.9
    assert Path(f"site{victim}/killed").exists()
    for rank in range(3):
        ledger = ledger_of(rank, "cache/site*/ledger.jsonl")
        assert len({name for name, _ in ledger.entries}) == len(ledger.entries)
        assert ledger.spent == pytest.approx(6.0, abs=0.01)
    assert ("at most 1 of them" in statement) == pooled
    assert at_sites(1, evolve, sites, pooled) == [(pixels, statement)]
    assert_all_refused(at_sites(1, evolve, sites, not pooled, may_fail=True), "another pooled=")
    release = Release.load("site0/cache/site0/release")
    assert "int64" not in ledger_text_of(release)
    other = PEDataModule(bars((50, 50, 50)), 1.0, method={"images": 30}).release
    assert ("at most 1 of them" in Release.combine([other, release]).statement) == pooled


def test_pooling_is_refused_early_without_sites_or_with_laplace_noise(tmp_path):
    with pytest.raises(UsageError, match="WGTStrategy"):
        trainer(max_epochs=1, callbacks=[DPSGD(1.0, pooled=True)]).fit(Net(), loader())
    with pytest.raises(UsageError, match="sites=Sites"):
        PEDataModule(bars(), 1.0, sites=True, pooled=True)
    with pytest.raises(UsageError, match="sites=Sites"):
        PEDataModule(bars(), 1.0, sites="roster.json")
    with pytest.raises(UsageError, match="Laplace"):
        PEDataModule(
            bars(), 1.0, sites=roster_of(tmp_path)[0], pooled=True, votes="counts", method={"noise": "laplace"}
        )
