"""The other tests in this folder are worth only as much as the stand-in device really refuses and counts."""

import copy

import pytest
import torch
import torch.distributed as dist
from devices import collectives, stand_in
from devices.targets import STAND_IN, WITHOUT_FLOAT64, count_waits, on_one_stand_in_and_cuda


def mixing(target):
    here, there = torch.ones(2, 2), torch.ones(2, 2, device=target.device)
    for mistake in (
        lambda: here + there,
        lambda: here.add_(there.sum()),
        lambda: there @ here,
        lambda: torch.cat([there, here]),
        lambda: here[there.long()],
        lambda: torch.nn.Conv2d(1, 1, 1)(there[None, None]),
        lambda: torch.rand(2, device=target.device, generator=torch.Generator()),
        there.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|type"):
            mistake()
    assert (there * torch.tensor(2.0))[torch.tensor([1])].tolist() == [[2, 2]]


@on_one_stand_in_and_cuda
def test_tensors_of_two_devices_do_not_mix(target):
    target.run(mixing)


def widening(target):
    there, refused = torch.ones(2, device=target.device), 0
    for attempt in (
        there.double,
        lambda: there.to("cpu", torch.float64),
        lambda: there.sum(dtype=torch.float64),
        lambda: torch.ones(2).double().to(target.device),
        lambda: torch.zeros(2, dtype=torch.float64, device=target.device),
    ):
        try:
            attempt()
        except TypeError:
            refused += 1
    return refused


@pytest.mark.slow
def test_float64_is_refused_on_request():
    assert (STAND_IN.run(widening), WITHOUT_FLOAT64.run(widening)) == (0, 5)
    assert torch._C._get_privateuse1_backend_name() != stand_in.NAME


def waiting(target):
    there = torch.arange(4.0, device=target.device)
    count_waits(target)

    def count(action):
        target.waits.clear()
        action()
        return len(target.waits)

    for action in (
        there.sum().item,
        there.tolist,
        there.cpu,
        there.nonzero,
        lambda: bool(there.any()),
        lambda: there[there > 1],
        lambda: there.equal(there + 0),
        lambda: there.new_tensor([1.0]),
        lambda: torch.ones(2).to(target.device),
    ):
        assert count(action) == 1, action
    for action in (
        lambda: (there * 2).view(2, 2).T.softmax(dim=1).argmax(),
        lambda: torch.where(there > 1, there, 0.0),
        lambda: torch.ones(2).to(target.device, non_blocking=True),
        lambda: there.to("cpu", non_blocking=True),
    ):
        assert count(action) == 0, target.waits


@on_one_stand_in_and_cuda
def test_each_wait_of_the_host_is_counted(target):
    target.run(waiting)


def memory(target):
    layer = torch.nn.BatchNorm1d(2).to(target.device)
    twin, values = copy.deepcopy(layer), torch.zeros(4, device=target.device)
    layer.weight.data = values[2:]
    values.add_(3), layer.running_mean.add_(1)
    assert (layer.weight.tolist(), twin.weight.tolist(), twin.running_mean.tolist()) == ([3, 3], [1, 1], [0, 0])

    early, event = values.to("cpu", non_blocking=True), stand_in.Event()
    event.record()
    assert early.isnan().all()
    assert event.query()
    assert early.tolist() == [3] * 4

    of_the_cpu = torch.get_rng_state()
    assert not torch.rand(4, device=target.device).equal(torch.rand(4, device=target.device))
    assert torch.get_rng_state().equal(of_the_cpu)

    dist.init_process_group(collectives.NAME, rank=0, world_size=1)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))


def test_views_early_reads_random_numbers_and_collectives_behave_as_on_a_gpu():
    STAND_IN.run(memory)
