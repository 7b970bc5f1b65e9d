import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from support import Net, assert_all_refused, assert_noise_level, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from lightning_wgt import Notice, PeerError, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.step import PrivateStep

pytestmark = pytest.mark.slow


class Logging(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
        self.mean, self.hidden = MeanMetric(), {"from Lightning": MeanMetric()}

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean(batch[0].mean())
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.hidden["from Lightning"].update(batch[0])
        self.hidden["from Lightning"].compute()
        self.log("val", batch[0].mean(), sync_dist=True)


def record_traffic(rank, strategy, data_seed, fix_noised_gradient):
    """A hash of every tensor that this rank hands to the process group, from the first sanity check on."""
    sent = []

    def recorded(original, position):
        def call(*args, **kwargs):
            sent.append(hashlib.sha256(args[position].detach().clone().numpy().tobytes()).hexdigest())
            return original(*args, **kwargs)

        return call

    class Recorded(Logging):
        def on_fit_start(self):
            for name, position in (("isend", 0), ("send", 0), ("all_reduce", 0), ("broadcast", 0), ("all_gather", 1)):
                setattr(torch.distributed, name, recorded(getattr(torch.distributed, name), position))

    if fix_noised_gradient:
        release, generator = PrivateStep.release, torch.Generator().manual_seed(rank)
        PrivateStep.release = lambda *args: torch.randn(len(release(*args)), generator=generator)
    torch.manual_seed(0)
    module, data = Recorded(), points(32 + 16 * rank, seed=data_seed + rank)
    fitting = trainer(
        strategy=strategy,
        devices=2,
        max_epochs=2,
        use_distributed_sampler=False,
        callbacks=[DPSGD(4.0, insecure_seed=0, public_size=64)],
    )
    fitting.fit(module, loader(data), loader(data))
    sent_in_fit = len(sent)
    validated = fitting.validate(module, loader(data), verbose=False)[0]["val"]
    return (
        sent[:sent_in_fit],
        flat(module).tolist(),
        validated == pytest.approx(float(data.tensors[0].mean()), abs=1e-6),
    )


@pytest.mark.parametrize("strategy", ["wgt", "ddp"])
def test_traffic_depends_on_private_data_only_through_the_noised_gradient(strategy):
    first, second = (on_ranks(2, record_traffic, strategy, seed, True) for seed in (0, 10))
    assert first == second
    assert len(first[0][0]) > 12
    assert first[0][2], "validation stays on its own rank"


def test_the_traffic_check_can_fail():
    first, second = (on_ranks(2, record_traffic, "wgt", seed, False) for seed in (0, 10))
    assert first[0][0] != second[0][0]


def fit_private(rank, strategy, shared, folder):
    noise = []

    class Idle(Net):
        def on_before_optimizer_step(self, optimizer):
            noise.append(self.unused.grad.numpy().copy())

    torch.manual_seed(0)
    module, private = Idle(), DPSGD(2.0, ledger_dir=folder, public_size=64 if shared or rank else 32)
    module.unused = nn.Parameter(torch.zeros(200))
    fitting = trainer(strategy=strategy, devices=2, max_epochs=2, use_distributed_sampler=shared, callbacks=[private])
    fitting.fit(module, loader(points(64 if shared or rank else 32)))
    events = [
        json.loads(line)["event"]
        for line in next(Path(folder).glob(f"*.rank{rank}.jsonl")).read_text().splitlines()[1:]
    ]
    return SimpleResult(private.spent, fitting.global_step, events, np.array(noise), flat(module))


class SimpleResult:
    def __init__(self, *fields):
        self.spent, self.steps, self.events, self.noise, self.weights = fields


@pytest.mark.system_entropy
def test_each_site_has_its_own_noise_and_ledger_and_cycled_batches_count(tmp_path):
    small, large = on_ranks(2, fit_private, "wgt", False, tmp_path)
    assert [(site.steps, len(site.events), site.events[0]["sampling_rate"]) for site in (small, large)] == [
        (16, 16, 1 / 4),
        (16, 16, 1 / 8),
    ]
    for site in (small, large):
        assert 1.99 < site.spent <= 2
        assert_noise_level(site.noise, site.events[0]["noise_multiplier"] / 8)
    assert abs(np.corrcoef(small.noise.flatten(), large.noise.flatten())[0, 1]) < 0.1
    assert np.array_equal(small.weights, large.weights)


@pytest.mark.parametrize("strategy", ["wgt", "ddp"])
def test_on_shared_data_every_rank_s_draw_is_counted(tmp_path, strategy):
    first, second = on_ranks(2, fit_private, strategy, True, tmp_path)
    assert (first.steps, len(first.events), first.events[0]["sampling_rate"]) == (8, 16, 1 / 8)
    assert 1.99 < first.spent == second.spent <= 2
    assert_noise_level(first.noise, first.events[0]["noise_multiplier"] / 8 / (2**0.5 if strategy == "ddp" else 1))
    assert np.array_equal(first.weights, second.weights)


def fit_wrongly(rank, early_stopping):
    callbacks = [DPSGD(2.0), *[EarlyStopping("val")] * early_stopping]
    fitting = trainer(
        strategy="wgt", devices=2, max_epochs=1, use_distributed_sampler=not early_stopping, callbacks=callbacks
    )
    fitting.fit(Logging(), loader(points(32 + rank)), loader())


def test_sites_must_say_so_and_cannot_steer_by_their_metrics():
    assert_all_refused(on_ranks(2, fit_wrongly, False, may_fail=True), "use_distributed_sampler=False")
    assert_all_refused(on_ranks(2, fit_wrongly, True, may_fail=True), "EarlyStopping", "share_metrics")


def fit_hosts_of_one_size(rank):
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank))
    features, labels = points(64).tensors
    fitting = trainer(strategy="wgt", num_nodes=2, max_epochs=1, callbacks=[DPSGD(2.0)])
    fitting.fit(Logging(), *[loader(TensorDataset(features + 100 * rank, labels))] * 2)
    return [float(fitting.callback_metrics[name]) for name in ("mean", "val")]


def test_hosts_keep_their_metrics_also_when_their_data_passes_for_shared():
    assert on_ranks(2, fit_hosts_of_one_size) == [pytest.approx([mean, mean], abs=1) for mean in (0, 100)]


def fit_twice_by_forking(rank):
    del os.environ["LOCAL_RANK"]
    private = DPSGD(2.0)
    trainer(strategy="wgt_fork", devices=2, max_epochs=1, callbacks=[private]).fit(Net(), loader())
    assert 1.99 < private.spent <= 2
    trainer(strategy="wgt_fork", devices=2, max_epochs=1, callbacks=[private]).fit(Net(), loader())


def test_a_process_that_forks_the_ranks_knows_what_they_spent():
    assert_all_refused(on_ranks(1, fit_twice_by_forking, may_fail=True), "already spent")


def fit_sites(rank, folder, hook):
    class Hooked(Net):
        def on_train_batch_end(self, *args):
            if (hook, self.global_step) in (("crash", 3), ("late crash", 8)):
                raise MemoryError
            if hook == "gather":
                self.all_gather(args[1][0].mean())

            if (hook, self.global_step) == ("crash", 1) and (folder / "save").exists():
                self.trainer.save_checkpoint(folder / "saved.ckpt")
            self.seen += hook == "buffer"

    module, private = Hooked(), DPSGD(1.0, ledger_dir=folder)
    module.register_buffer("seen", torch.zeros(()))
    fitting = trainer(strategy="wgt", devices=2, max_steps=8, use_distributed_sampler=False, callbacks=[private])
    fitting.fit(module, loader(points(63 + rank)))
    return fitting.global_step, private.spent


def test_sites_that_die_before_any_checkpoint_get_no_second_budget(tmp_path):
    on_ranks(2, fit_sites, tmp_path, "crash", may_fail=True)
    for steps, spent in on_ranks(2, fit_sites, tmp_path, None):
        assert (steps, spent) == (8 - 3, pytest.approx(1, abs=0.01))
    assert len(list(tmp_path.glob("*.jsonl"))) == 2
    assert on_ranks(2, fit_sites, tmp_path, None)[0][0] == 8, "a run that has ended is not adopted"


def test_sites_that_died_after_a_checkpoint_do_not_waste_the_rest_on_new_weights(tmp_path):
    (tmp_path / "save").touch()
    on_ranks(2, fit_sites, tmp_path, "crash", may_fail=True)
    assert_all_refused(on_ranks(2, fit_sites, tmp_path, None, may_fail=True), "Resume it with ckpt_path=")


def test_sites_that_die_after_their_last_step_are_refused_at_every_restart(tmp_path):
    on_ranks(2, fit_sites, tmp_path, "late crash", may_fail=True)
    for _ in range(2):
        assert_all_refused(on_ranks(2, fit_sites, tmp_path, None, may_fail=True), "died had spent its budget")
    assert len(list(tmp_path.glob("*.jsonl"))) == 2


def fit_on_swapped_disks(rank, folder):
    with pytest.warns(Notice, match="their ε add up"):
        fit_sites(rank, folder / str(1 - rank), None)


def fit_on_own_disks(rank, folder):
    fit_sites(rank, folder / str(rank), "crash")


def test_sites_that_die_and_come_back_with_other_ranks_are_told_that_the_runs_add_up(tmp_path):
    on_ranks(2, fit_on_own_disks, tmp_path, may_fail=True)
    assert on_ranks(2, fit_on_swapped_disks, tmp_path) == [None, None]


@pytest.mark.parametrize(("hook", "message"), [("gather", "share_metrics"), ("buffer", "seen changed")])
def test_a_site_s_raw_values_are_stopped_before_they_leave(tmp_path, hook, message):
    assert_all_refused(on_ranks(2, fit_sites, tmp_path, hook, may_fail=True), message)


def fit_with_a_collective_in_the_step(rank):
    class Gathering(Net):
        def training_step(self, batch, batch_idx):
            self.all_gather(torch.ones(1))
            return super().training_step(batch, batch_idx)

    blocks = (layer for _ in range(12) for layer in (torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4)))
    module = Gathering(torch.nn.Sequential(*blocks))
    trainer(strategy="wgt", devices=2, max_steps=2, callbacks=[DPSGD(2.0)]).fit(module, loader())
    return module.network[-1].running_var.tolist()


def test_all_ranks_hold_the_same_variances():
    first, second = on_ranks(2, fit_with_a_collective_in_the_step)
    assert first == second != [1.0] * 4


def buffer_after_a_peer_s_hook_wrote_to_its_own(rank):
    class Writing(Net):
        def on_before_optimizer_step(self, optimizer):
            self.seen.fill_(rank)

        def on_train_batch_end(self, *_):
            found.append(float(self.seen))

    found, module = [], Writing()
    module.register_buffer("seen", torch.zeros(1))
    with pytest.raises((UsageError, PeerError)):
        trainer(strategy="wgt", devices=2, max_steps=2, callbacks=[DPSGD(8.0)]).fit(module, loader())
    return found


def test_a_buffer_that_a_hook_writes_to_just_before_the_step_reaches_no_peer():
    assert on_ranks(2, buffer_after_a_peer_s_hook_wrote_to_its_own) == [[0.0], [1.0]]
