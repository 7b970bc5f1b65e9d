import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from support import Net, assert_all_refused, bars, first_always, flat, loader, on_ranks, points, trainer
from torch import nn

from lightning_wgt import ImageDataModule, Notice, WGTStrategy
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.slow


class Noisy(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)))

    def validation_step(self, batch, batch_idx):
        self.log("own", float(self.global_rank - self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def fit(rank, ranks, callbacks=(), resume=None, strategy=None, loading=dict, **options):
    module = Noisy()
    fitting = trainer(
        strategy=strategy or WGTStrategy(mixing="random", seed=5), devices=ranks, use_distributed_sampler=False,
        callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **{"max_epochs": 3, **options},
    )  # fmt: skip
    fitting.fit(module, loader(points(40 - 8 * rank, rank), shuffle=True, **loading()), loader(), ckpt_path=resume)
    return module, fitting


def weights(module):
    return np.append(flat(module), module.network[1].running_var)


def fit_then_resume_from_each(rank, ranks, folder, when, loading=dict):
    whole, _ = fit(rank, ranks, [ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)], loading=loading)
    files = sorted(Path(folder).glob("*.ckpt"))
    return weights(whole), {file.name: weights(fit(rank, ranks, resume=file, loading=loading)[0]) for file in files}


@pytest.mark.parametrize(
    ("ranks", "when"),
    [
        (1, {"every_n_train_steps": 4}),
        (3, {}),
        (2, {"save_on_train_epoch_end": False}),
        (2, {"every_n_train_steps": 2}),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, ranks, when):
    for whole, resumed in on_ranks(ranks, fit_then_resume_from_each, ranks, tmp_path / "saved", when):
        assert len(resumed) >= 3
        assert [name for name, found in resumed.items() if not np.array_equal(found, whole)] == []


def own_generator():
    return {"generator": torch.Generator().manual_seed(1)}


def workers():
    return {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.mark.parametrize("loading", [own_generator, workers])
def test_a_resume_repeats_the_order_of_any_shuffling_loader(tmp_path, loading):
    for whole, resumed in on_ranks(2, fit_then_resume_from_each, 2, tmp_path, {"every_n_train_steps": 3}, loading):
        assert len(resumed) == 5
        assert [name for name, found in resumed.items() if not np.array_equal(found, whole)] == []


def save_weights_only(rank, folder):
    module, fitting = fit(rank, 3, max_epochs=1)
    fitting.save_checkpoint(folder / f"disk{rank > 0}/weights.ckpt", weights_only=True)
    return weights(module)


def test_weights_alone_reach_every_disk(tmp_path):
    trained = on_ranks(3, save_weights_only, tmp_path)[0]
    files = list(tmp_path.glob("disk*/*"))
    assert [np.array_equal(weights(Noisy.load_from_checkpoint(file)), trained) for file in files] == [True, True]


class SaveHere(ModelCheckpoint):
    """Saves into a folder that the other ranks do not look in."""

    def on_train_epoch_end(self, fitting, module):
        if fitting.current_epoch == 0:
            fitting.save_checkpoint(f"{fitting.default_root_dir}/own.ckpt")


def fit_on_own_disk(rank, folder):
    own = folder / f"site{rank}"
    whole, _ = fit(rank, 2, [SaveHere(save_top_k=0)], default_root_dir=own)
    resumed, _ = fit(rank, 2, resume=own / "own.ckpt")
    return (
        weights(whole),
        weights(resumed),
        weights(Noisy.load_from_checkpoint(own / "own.ckpt")),
        len(list(own.glob("own*"))),
    )


def test_sites_need_no_shared_disk(tmp_path):
    first, second = on_ranks(2, fit_on_own_disk, tmp_path)
    for whole, resumed, saved, files in (first, second):
        assert np.array_equal(whole, resumed)
        assert np.array_equal(saved, first[2])
        assert files == 2


def fit_keeping_the_best(rank, folder):
    keeper = ModelCheckpoint(folder, "{own:.0f}", monitor="own", save_last=True)
    module, fitting = fit(rank, 2, [keeper])
    fitting.save_checkpoint(folder / "light.ckpt", weights_only=True)
    final = weights(module)
    fitting.validate(module, loader(), ckpt_path="best", verbose=False)
    longer, _ = fit(rank, 2, [ModelCheckpoint(folder, save_top_k=0, save_last=False)], resume="last", max_epochs=3)
    return final, weights(module), weights(longer)


def test_top_k_with_an_unsynced_metric_leaves_whole_sets_of_the_average(tmp_path):
    results = on_ranks(2, fit_keeping_the_best, tmp_path / "saved")
    names = sorted(file.name.rsplit(".", "rank" in file.name)[0] for file in (tmp_path / "saved").iterdir())
    assert names == [
        "last.ckpt",
        "last.ckpt.rank0",
        "last.ckpt.rank1",
        "light.ckpt",
        "own=-2.ckpt",
        "own=-2.ckpt.rank0",
        "own=-2.ckpt.rank1",
    ]
    for name in ("last.ckpt", "light.ckpt", "own=-2.ckpt"):
        saved = weights(Noisy.load_from_checkpoint(tmp_path / "saved" / name))
        assert all(np.array_equal(found, saved) for result in results for found in result)


def fit_saving_last(rank, folder, kill_at=None, resume=None):
    writes, replace = [], Path.replace

    def replace_or_die(path, target):
        writes.append(target)
        if [rank, len(writes)] == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)

    Path.replace = replace_or_die
    return weights(fit(rank, 2, [ModelCheckpoint(folder, "latest", enable_version_counter=False)], resume)[0])


@pytest.mark.parametrize("kill_at", first_always([1, 2], [0, 3], [0, 4]))
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(tmp_path, kill_at):
    whole = on_ranks(2, fit_saving_last, tmp_path / "whole")
    assert on_ranks(2, fit_saving_last, tmp_path / "cut", kill_at, may_fail=True)[kill_at[0]] == "no result"
    assert torch.load(tmp_path / "cut/latest.ckpt")["epoch"] == 0
    assert np.array_equal(on_ranks(2, fit_saving_last, tmp_path / "cut", None, tmp_path / "cut/latest.ckpt"), whole)


def test_a_missing_rank_file_is_named_on_every_rank(tmp_path):
    on_ranks(2, fit_saving_last, tmp_path)
    next(tmp_path.glob("*.rank1.*")).unlink()
    assert_all_refused(
        on_ranks(2, fit_saving_last, tmp_path, None, tmp_path / "latest.ckpt", may_fail=True), "rank1", "missing"
    )


def resume_from_ddp(rank, folder):
    fit(0, 2, [ModelCheckpoint(folder, "ddp")], strategy="ddp", max_epochs=1)
    with pytest.warns(Notice, match="starts anew") if rank == 0 else torch.enable_grad():
        return fit(rank, 2, resume=folder / "ddp.ckpt")[1].global_step


def test_a_ddp_checkpoint_resumes_with_a_notice(tmp_path):
    assert on_ranks(2, resume_from_ddp, tmp_path) == [15, 15]


def fail_with_saving_on(rank, folder):
    class Failing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if rank == 1 and self.global_step == 2:
                raise ZeroDivisionError

    callbacks = [ModelCheckpoint(folder, save_on_exception=True)]
    trainer(strategy="wgt", devices=2, max_epochs=1, enable_checkpointing=True, callbacks=callbacks).fit(
        Failing(), loader()
    )


def test_one_rank_s_exception_does_not_wait_for_a_save(tmp_path):
    other, failing = on_ranks(2, fail_with_saving_on, tmp_path, may_fail=True, seconds=60)
    assert (other.kind, failing.kind) == ("PeerError", "ZeroDivisionError")


def fit_with_weight_averaging(rank):
    module = Classifier()
    fitting = trainer(strategy="wgt", devices=3, max_epochs=1, callbacks=[EMAWeightAveraging(decay=0.8)])
    fitting.fit(module, ImageDataModule(bars(), 4))
    return flat(module).tolist()


def test_weight_averaging_leaves_one_model_on_all_ranks():
    first, *others = on_ranks(3, fit_with_weight_averaging)
    assert others == [first, first]
