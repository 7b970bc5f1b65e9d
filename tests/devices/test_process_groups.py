"""Process groups that the user has started, and links that fail while a device waits for them."""

from datetime import timedelta

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from devices import collectives, stand_in
from devices.targets import STAND_IN, on_one_stand_in_and_cuda, on_the_cpu, weights
from support import Net, loader, points, trainer
from test_wgt_on_devices import Validated, network

from lightning_wgt import PeerError, WGTStrategy
from lightning_wgt.shared_gpus import SharedGPUs

pytestmark = pytest.mark.slow


def fit_in_own_group(target, rank, backend=None):
    dist.init_process_group(backend, rank=rank, world_size=2)
    module = Validated(network())
    options = {"devices": 2, "use_distributed_sampler": False, "max_epochs": 1}
    fitting = target.trainer(strategy=WGTStrategy(), **options)
    fitting.fit(module, loader(points(16, seed=rank)), loader(points(16, seed=rank)))
    return [*weights(module), float(fitting.callback_metrics["loss"])]


@on_one_stand_in_and_cuda
def test_a_group_from_a_bare_init_process_group_works(target):
    expected = on_the_cpu(fit_in_own_group, "gloo", ranks=2)
    np.testing.assert_allclose(target.on_ranks(2, fit_in_own_group), expected, atol=1e-5)
    if target.type != "cuda":  # Where there is a GPU, torch gives such a group no back end for the CPU.
        np.testing.assert_allclose(on_the_cpu(fit_in_own_group, ranks=2), expected, atol=1e-6)


def fit_on_one_gpu(target, rank):
    """As the sites of `compare` do where there are fewer GPUs than sites."""
    if target.type == "cuda":
        options = {"accelerator": SharedGPUs(), "strategy": WGTStrategy(process_group_backend="gloo")}
        fitting = trainer(devices=2, use_distributed_sampler=False, max_epochs=1, **options)
    else:
        if target.type == stand_in.NAME:
            collectives.let_gloo_reduce_the_stand_in_s_tensors()
        dist.init_process_group("gloo", rank=rank, world_size=2)
        fitting = target.trainer(strategy=WGTStrategy(), devices=2, use_distributed_sampler=False, max_epochs=1)
    torch.manual_seed(0)
    fitting.fit(module := Net(), loader(points(64, seed=rank), 8))
    return weights(module)


@on_one_stand_in_and_cuda
def test_ranks_that_share_a_gpu_send_by_gloo_and_get_the_cpu_s_weights(target):
    found = target.on_ranks(2, fit_on_one_gpu, gpus=1)
    np.testing.assert_allclose(found, on_the_cpu(fit_on_one_gpu, ranks=2), atol=1e-5)


def fit_until_the_links_fail(target, rank, seconds, noticed):
    class Cutting(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                collectives.cut_links(noticed=noticed)

    dist.init_process_group(rank=rank, world_size=2)
    strategy, options = WGTStrategy(timeout=timedelta(seconds=seconds)), {"devices": 2, "max_epochs": 1}
    fitting = target.trainer(strategy=strategy, callbacks=[Cutting()], **options)
    with pytest.raises(PeerError, match=f"WGT stopped on rank {rank}"):
        fitting.fit(Net(), loader())
    return fitting.global_step >= 2 and stand_in.state.running.is_set()


@pytest.mark.parametrize(("seconds", "noticed"), [(6, False), (3600, True)], ids=["timeout", "error"])
def test_a_stuck_collective_is_a_peer_error_and_not_the_end_of_the_process(seconds, noticed):
    assert STAND_IN.on_ranks(2, fit_until_the_links_fail, seconds, noticed) == [True, True]
