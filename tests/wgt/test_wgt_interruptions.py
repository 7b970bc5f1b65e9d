"""Slurm's requeue signal, data that ends early, and a torch that has dropped a deprecated function."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Net, assert_all_refused, flat, loader, on_ranks, points, trainer
from torch.utils.data import IterableDataset
from wgt.test_wgt_checkpoints import Noisy, weights

from lightning_wgt.callbacks import DPSGD

pytestmark = pytest.mark.slow


def as_a_slurm_task(rank, ranks, folder):
    """`scontrol` only notes how it was called."""
    script = folder / f"bin{rank}/scontrol"
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\necho "$@" >> {folder}/requests\n')
    script.chmod(0o700)
    del os.environ["LOCAL_RANK"]
    os.environ["PATH"] = f"{script.parent}{os.pathsep}{os.environ['PATH']}"
    slurm = {"JOB_ID": 7, "JOB_NAME": "fit", "NTASKS": ranks, "NTASKS_PER_NODE": ranks, "NODEID": 0}
    slurm |= {"PROCID": rank, "LOCALID": rank, "NODELIST": "127.0.0.1"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})


def jobs_until_the_end(rank, ranks, signalled, folder):
    """The signal comes within a step. The checkpoints fall within an epoch and at the end of one."""

    class Signalled(Noisy):
        def on_before_optimizer_step(self, optimizer):
            if rank in signalled and self.global_step in steps:
                os.kill(os.getpid(), signal.SIGUSR1)

    def job(root):
        torch.manual_seed(rank)
        module = Signalled()
        options = {"max_epochs": 5, "use_distributed_sampler": False, "default_root_dir": folder / root}
        fitting = trainer(strategy="wgt", devices=ranks, **options)
        try:
            fitting.fit(module, loader(points(40, rank), shuffle=True), loader())
        except SystemExit:
            stops.append(fitting.global_step)
            return job(root)
        return weights(module)

    as_a_slurm_task(rank, ranks, folder)
    stops, steps = [], (1, 8, 14) if ranks == 1 else (1, 7, 13)
    requeued, steps = job("requeued"), ()
    return stops, np.array_equal(requeued, job("whole"))


@pytest.mark.parametrize(("ranks", "signalled"), [(1, [0]), (2, [0, 1]), (3, [2])])
def test_slurm_s_signal_gives_a_checkpoint_from_which_the_next_job_goes_on(tmp_path, ranks, signalled):
    first, *others = on_ranks(ranks, jobs_until_the_end, ranks, signalled, tmp_path)
    stops, is_as_uninterrupted = first
    assert others == [first] * (ranks - 1)
    assert is_as_uninterrupted
    assert len(stops) == 3
    assert any(stop % 5 == 0 for stop in stops), stops
    assert (tmp_path / "requests").read_text() == "requeue 7\n" * 3


def private_jobs(rank, ranks, strategy, folder):
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("record", torch.zeros(4))

        def training_step(self, batch, batch_idx):
            self.record.copy_(batch[0][0])
            if self.global_step == 2 and rank == 0 and not Path(folder, "signalled").exists():
                Path(folder, "signalled").touch()
                os.kill(os.getpid(), signal.SIGUSR1)
            return super().training_step(batch, batch_idx)

    as_a_slurm_task(rank, ranks, folder)
    for _ in range(2):
        private = DPSGD(8.0)
        fitting = trainer(strategy=strategy, devices=ranks, max_steps=10, callbacks=[private], default_root_dir=folder)
        if strategy == "auto":  # Lightning's own handler lets the job run on, until Slurm ends it.
            fitting.fit_loop.epoch_loop.on_advance_end = lambda _, run=fitting: run.ckpt_path or end_if_requeued(folder)
        try:
            fitting.fit(Remembering(), loader())
        except SystemExit:
            continue
    return Path(fitting.ckpt_path).name, private.spent


def end_if_requeued(folder):
    if Path(folder, "requests").exists():
        raise SystemExit


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "wgt")])
def test_a_signal_within_a_private_step_saves_nothing_of_a_record(tmp_path, ranks, strategy):
    for resumed_from, spent in on_ranks(ranks, private_jobs, ranks, strategy, tmp_path):
        assert (resumed_from, spent) == ("hpc_ckpt_1.ckpt", pytest.approx(8.0, abs=0.05))
    assert not torch.load(tmp_path / "hpc_ckpt_1.ckpt")["state_dict"]["record"].any()
    assert len(list(tmp_path.glob("privacy_ledgers/*.rank0.jsonl"))) == 1


class Stream(IterableDataset):
    def __init__(self, count):
        self.records = points(count)

    def __iter__(self):
        return iter(self.records)


def fit_on_streams(rank, options):
    module = Net()
    trainer(strategy="wgt", devices=2, **options).fit(module, loader(Stream(24 + 16 * rank)))
    return flat(module)


@pytest.mark.parametrize("options", [{"max_epochs": 1}, {"max_epochs": 2, "accumulate_grad_batches": 2}])
def test_streams_of_uneven_length_are_named_as_the_cause(options):
    results = on_ranks(2, fit_on_streams, options, may_fail=True, seconds=60)
    assert_all_refused(results, "data of rank 0 ends while that of rank 1 goes on", "limit_train_batches")


def fit_without_the_deprecated_function(rank):
    if hasattr(torch.distributed, "set_timeout"):
        del torch.distributed.distributed_c10d._set_pg_timeout
    return [fit_on_streams(rank, limit) for limit in ({"max_steps": 3}, {"max_epochs": 2, "limit_train_batches": 3})]


def test_uneven_streams_train_up_to_a_limit_and_torch_s_private_timeout_is_not_needed():
    assert np.array_equal(*on_ranks(2, fit_without_the_deprecated_function))
