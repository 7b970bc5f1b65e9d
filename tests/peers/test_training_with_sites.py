"""WGT between real processes over TLS, each in a folder of its own."""

import os
import stat
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from support import (
    Net,
    assert_all_refused,
    at_sites,
    first_always,
    flat,
    kill_once,
    loader,
    on_ranks,
    points,
    roster_of,
    trainer,
)
from torch.optim import SGD
from wgt.reference import LeastSquares, optimum

from lightning_wgt import Sites, UsageError, WGTStrategy
from lightning_wgt.peers.roster import Roster
from lightning_wgt.wgt.strategy import rejoining
from lightning_wgt.wgt.strategy.checkpoints import Checkpoints

pytestmark = pytest.mark.slow
SIZES = [48, 24, 16]


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


def fit(rank, sites, *, callbacks=(), ckpt_path=None, **options):
    L.seed_everything(rank)
    module = Validated(optimizer=partial(SGD, lr=0.05, momentum=0.9))
    L.seed_everything(rank)
    on_gloo = {} if sites else {"devices": 3, "use_distributed_sampler": False}
    strategy = WGTStrategy(sites=sites and sites[rank], site_weights="size")
    fitting = trainer(**{"strategy": strategy, "max_epochs": 4, "callbacks": list(callbacks), **on_gloo, **options})
    fitting.fit(
        module, loader(points(SIZES[rank], rank), shuffle=True), loader(points(8 + 8 * rank)), ckpt_path=ckpt_path
    )
    if sites and rank == 1:  # Nothing after the fit needs the other sites.
        fitting.save_checkpoint("final.ckpt")
        fitting.validate(module, loader(), ckpt_path="final.ckpt", verbose=False)
    return fitting.global_step, flat(module)


@pytest.fixture(scope="module")
def over_gloo():
    return on_ranks(3, fit, None)[0][1]


def test_sites_learn_what_ranks_over_gloo_do(tmp_path, over_gloo):
    for steps, weights in at_sites(3, fit, roster_of(tmp_path, (True, False, True))):
        assert steps == 24
        np.testing.assert_allclose(weights, over_gloo, atol=1e-6)


def least_squares(rank, sites):
    module = LeastSquares()
    module.training_step = lambda *_: module.loss(rank)
    trainer(strategy=WGTStrategy(decay=1.0, sites=sites[rank]), max_epochs=8).fit(module, loader(points(50), 1))
    return flat(module)


def test_the_default_topology_uses_the_links_that_exist(tmp_path):
    for x in at_sites(4, least_squares, roster_of(tmp_path, (False, True, False, False))):
        np.testing.assert_allclose(x, optimum(4), atol=1e-4)


def fit_until_killed(rank, sites, victim, when):
    class Killer(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if rank == victim and when == trainer.global_step:
                kill_once()

        def on_train_start(self, *args):
            with Path("starts").open("a") as file:
                file.write("*")
            if rank == victim and when == "at the start":
                kill_once()

    def write(self, content, path, options, *, private=False, write=Checkpoints._write):
        if rank == victim and when == "in the first save":
            kill_once()
        if rank == victim and when == "in a save" and not private and content["global_step"] == 12:
            kill_once()
        write(self, content, path, options, private=private)

    Checkpoints._write = write
    # The logger gives a restarted site a new folder, and the script names no checkpoint.
    return fit(
        rank,
        sites,
        callbacks=[Killer(), ModelCheckpoint(), OnExceptionCheckpoint("failed")],
        logger=L.pytorch.loggers.CSVLogger("logs"),
        enable_checkpointing=True,
    )


@pytest.mark.parametrize(
    ("victim", "when"),
    first_always((0, 15), (1, "in a save"), (2, 3), (0, "at the start"), (2, "in the first save"), count=2),
)
def test_a_killed_site_rejoins_and_the_others_only_wait(tmp_path, over_gloo, victim, when):
    results = at_sites(3, fit_until_killed, roster_of(tmp_path, (True, False, True)), victim, when)
    assert [path.parent.name for path in Path().glob("site*/killed")] == [f"site{victim}"]
    starts = {Path(f"site{rank}/starts").read_text() for rank in range(3)}
    assert starts == {"**"} or when == "at the start"
    for rank, (steps, weights) in enumerate(results):
        assert steps == 24
        assert np.array_equal(weights, results[0][1])
        if when in (15, "in a save"):
            np.testing.assert_allclose(weights, over_gloo, atol=1e-6)
        files = list(Path(f"site{rank}").rglob("*.rank*"))
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        assert not any("start" in file.name for file in files)


def fit_for(rank, sites, epochs):
    keeper = ModelCheckpoint(f"kept by {sites[rank].name}", save_last=True)
    return fit(rank, sites, callbacks=[keeper], ckpt_path="last", max_epochs=epochs, enable_checkpointing=True)


def test_all_sites_resume_and_go_on_with_fewer_only_by_choice(tmp_path):
    sites = roster_of(tmp_path)
    at_sites(3, fit_for, sites, 1)
    _, before = at_sites(3, fit_for, sites, 2)[0]
    Roster(sites[0]._roster.cards[:2]).save(tmp_path / "two.json")
    fewer = [Sites(tmp_path / "two.json", tmp_path / name) for name in "AB"]
    assert_all_refused(at_sites(2, fit_for, fewer, 3, may_fail=True), "accept_new_roster=True")
    fewer = [Sites(tmp_path / "two.json", tmp_path / name, accept_new_roster=True) for name in "AB"]
    (steps, first), (_, second) = at_sites(2, fit_for, fewer, 3)
    assert steps == 18
    assert np.array_equal(first, second)
    assert 0 < np.linalg.norm(first - before) < np.linalg.norm(before) / 2


def with_a_peer_that_names_an_old_save(rank, sites):
    if rank:
        token = next(Path().rglob("last.ckpt.rank*")).suffix[1:]
        rejoining.History = partial(rejoining.History, tokens=[token])
    return fit(rank, sites)


def test_a_peer_cannot_make_a_site_load_a_finished_fit_s_checkpoint(tmp_path):
    sites = roster_of(tmp_path, (True, False))
    at_sites(2, fit_for, sites, 1)
    assert_all_refused(at_sites(2, with_a_peer_that_names_an_old_save, sites, may_fail=True), "site A lacks")


def stopped_by_one(rank, sites):
    stopper = EarlyStopping("loss", stopping_threshold=100 if rank else None, patience=100)
    return fit(rank, sites, callbacks=[stopper], max_time={"hours": 1})[0]


def test_one_site_s_decision_to_stop_holds_for_all(tmp_path):
    assert at_sites(2, stopped_by_one, roster_of(tmp_path, (True, False))) == [6, 6]


def on_devices(rank, sites, devices):
    torch.manual_seed(0)
    module, own = Net(), devices if rank else 1
    strategy = WGTStrategy(sites=sites[rank], start_method="fork")
    fitting = trainer(
        strategy=strategy, devices=own, max_epochs=3, enable_checkpointing=True, callbacks=[KillsRank0(rank)]
    )
    fitting.fit(module, loader(points(32, rank), 32 // own))
    return flat(module)


class KillsRank0(L.Callback):
    def __init__(self, rank):
        self.rank = rank

    def on_train_batch_start(self, trainer, *args):
        if self.rank == 0 and trainer.global_step == 2:
            kill_once()


def test_a_site_with_two_devices_is_one_agent_and_waits_for_a_killed_site(tmp_path):
    sites = roster_of(tmp_path, (True, False))
    np.testing.assert_allclose(at_sites(2, on_devices, sites, 2), at_sites(2, on_devices, sites, 1), atol=1e-6)


def with_nan(rank, sites):
    class Broken(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (float("nan") if rank == 1 and batch_idx == 1 else 1)

    trainer(strategy=WGTStrategy(sites=sites and sites[rank]), devices=1 if sites else 3, max_epochs=9).fit(
        Broken(), loader()
    )


def test_a_nan_loss_is_named_by_where_it_began(tmp_path):
    assert_all_refused(at_sites(3, with_nan, roster_of(tmp_path), may_fail=True), "the gradient on site B are NaN")
    assert_all_refused(on_ranks(3, with_nan, None, may_fail=True), "the gradient on rank 1 are NaN")


def test_sites_must_be_sites():
    with pytest.raises(UsageError, match="must be a Sites"):
        WGTStrategy(sites="roster.json")


def listening_addresses(rank):
    trainer(strategy="wgt", devices=2, max_steps=1).fit(Net(), loader())
    port = f":{int(os.environ['MASTER_PORT']):04X}"
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    found = [row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A"]
    torch.distributed.barrier()
    return found


def test_the_rendezvous_of_ranks_listens_only_at_its_address():
    assert on_ranks(2, listening_addresses) == [["0100007F"]] * 2
