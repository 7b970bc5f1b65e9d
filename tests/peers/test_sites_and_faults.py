import os
import signal
import time
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from support import Net, assert_all_refused, bars, first_always, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.optim import SGD
from wgt.reference import LeastSquares, optimum

from lightning_wgt import ImageDataModule, WGTStrategy
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.slow
SIZES = [50, 20, 10]


def fit_sites(rank, site_weights):
    module = LeastSquares()
    strategy = WGTStrategy(decay=1.0, site_weights=site_weights)
    fitting = trainer(strategy=strategy, devices=3, max_epochs=8, use_distributed_sampler=False)
    fitting.fit(module, loader(points(SIZES[rank]), batch_size=1))
    return fitting.global_step, flat(module)


@pytest.mark.parametrize(("site_weights", "weights"), [("equal", None), ("size", SIZES)])
def test_sites_of_different_sizes_finish_together_at_the_weighted_optimum(site_weights, weights):
    for steps, x in on_ranks(3, fit_sites, site_weights):
        assert steps == 400
        np.testing.assert_allclose(x, optimum(3, weights), atol=1e-4)


class Validated(Net):
    on_step = False

    def validation_step(self, batch, batch_idx):
        self.log(
            "rank",
            float(self.global_rank),
            on_step=self.on_step,
            on_epoch=True,
            sync_dist=True,
            batch_size=len(batch[0]),
        )


def validate_unevenly(rank, on_step):
    module, fitting = Validated(), trainer(strategy="wgt", devices=2, max_epochs=1, use_distributed_sampler=False)
    module.on_step = on_step
    fitting.fit(module, loader(), loader(points(8 + 16 * rank)))
    return float(fitting.callback_metrics["rank"])


def test_uneven_validation_is_weighted_by_size_and_cannot_sync_each_step():
    assert on_ranks(2, validate_unevenly, False) == [0.75, 0.75]
    assert_all_refused(on_ranks(2, validate_unevenly, True, may_fail=True), "on_step=False")


def fit_with_a_difference(rank, difference):
    def on_rank_one(name, changed, usual):
        return changed if rank and difference == name else usual

    module = Net(nn.Linear(4, on_rank_one("model", 5, 3)), partial(SGD, momentum=on_rank_one("momentum", 0.5, 0.9)))
    data = points(on_rank_one("size", 48, 64), seed=on_rank_one("records", 1, 0))
    strategy = WGTStrategy(
        on_rank_one("topology", "ring", "complete"),
        on_rank_one("decay", 0.5, 1.0),
        mixing=on_rank_one("mixing", "random", "equal"),
        wire_bits=on_rank_one("wire", 8, 32),
    )
    trainer(strategy=strategy, devices=3, max_epochs=on_rank_one("epochs", 2, 1)).fit(module, loader(data))


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ("size", "use_distributed_sampler=False"),
        ("records", "use_distributed_sampler=False"),
        ("model", "network.weight is (3, 4)"),
        ("momentum", "is [0.9] on rank 0 and [0.5] on rank 1"),
        ("topology", "topology"),
        ("decay", "decay"),
        ("mixing", "mixing is equal on rank 0 and random on rank 1"),
        ("wire", "wire_bits"),
        ("epochs", "max_epochs is 1 on rank 0 and 2 on rank 1"),
    ],
)
def test_ranks_that_differ_get_an_error_and_no_hang(difference, words):
    assert_all_refused(on_ranks(3, fit_with_a_difference, difference, may_fail=True), words)


def fit_with_a_missing_class(rank):
    images = bars()
    images.classes = ["cat", "dog", "eel"][rank : rank + 2]
    trainer(strategy="wgt", devices=2, max_steps=1).fit(Classifier(), ImageDataModule(images))


def test_sites_whose_labels_mean_other_classes_are_refused():
    assert_all_refused(on_ranks(2, fit_with_a_missing_class, may_fail=True), "classes= is ['cat', 'dog'] on rank 0")


TIMEOUT = 15


def fit_until_a_fault(rank, culprit, fault, folder):
    class Faulty(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if fault != "freeze in a collective":
                self.fail()

        def validation_step(self, batch, batch_idx):
            self.fail()
            self.log("synced", 1.0, sync_dist=True)

        def fail(self):
            if rank == culprit and self.global_step >= 5:
                (folder / "time").write_text(str(time.time()))
                if fault == "hang":
                    time.sleep(100)
                elif fault == "raise":
                    raise KeyError("a patient's name")
                os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    trainer(strategy=WGTStrategy(timeout=timedelta(seconds=TIMEOUT)), devices=4, max_epochs=1000).fit(
        Faulty(), loader(), loader()
    )


@pytest.mark.parametrize(
    ("culprit", "fault"),
    first_always(
        (2, "kill"),
        (2, "raise"),
        (3, "freeze"),
        (0, "kill"),
        (0, "freeze"),
        (1, "freeze in a collective"),
        (1, "hang"),
        count=3,
    ),
)
def test_a_failed_peer_ends_all_others_with_its_name(tmp_path, culprit, fault):
    results = on_ranks(4, fit_until_a_fault, culprit, fault, tmp_path, may_fail=True, ignore=[culprit], seconds=60)
    del results[culprit]
    assert_all_refused(results, f": rank {culprit} (on ")
    for result in results:
        assert result.message.count("(on ") == 1
        assert "patient" not in result.message
        assert result.at - float((tmp_path / "time").read_text()) < TIMEOUT


def fit_until_sigterm(rank, target, folder):
    class Terminated(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if rank == target and self.global_step == 5:
                os.kill(os.getpid(), signal.SIGTERM)

    module, keeper = Terminated(), ModelCheckpoint(folder, "stopped", save_on_exception=True, every_n_epochs=100)
    fitting = trainer(strategy="wgt", devices=3, max_epochs=1000, callbacks=[keeper], enable_checkpointing=True)
    with pytest.raises(SystemExit):
        fitting.fit(module, loader(points(600)))
    return fitting.global_step, flat(module).tolist()


@pytest.mark.parametrize("target", [0, 2])
def test_sigterm_to_any_rank_stops_all_at_one_step_with_a_checkpoint(tmp_path, target):
    first, *others = on_ranks(3, fit_until_sigterm, target, tmp_path)
    assert others == [first, first]
    assert 6 <= first[0] <= 9
    assert flat(Net.load_from_checkpoint(tmp_path / "stopped.ckpt")).tolist() == first[1]
    assert len(list(tmp_path.glob("stopped.ckpt.rank*"))) == 3
