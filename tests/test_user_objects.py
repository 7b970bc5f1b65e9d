"""Work on a copy of a user's objects, or work that is undone, must leave them as they were."""

import queue
import random
import threading
import tracemalloc
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Net, points
from torch import nn

from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.snapshot import restored
from lightning_wgt.user_objects import copy_of


@dataclass(slots=True)
class Slotted:
    count: int = 0


def counter():
    count = 0

    def advance(by):
        nonlocal count
        count += by
        return count

    return advance


STATE = {
    "list": (lambda: [1], lambda s: s.append(2), list),
    "long list": (lambda: [0] * 50_000, lambda s: s.append(2), list),
    "set": (lambda: {1}, lambda s: s.add(2), set),
    "deque": (lambda: deque([1], 1), lambda s: s.append(2), list),
    "order": (lambda: OrderedDict(a=1, b=2), lambda s: s.move_to_end("a"), lambda s: list(s.items())),
    "beside a lock": (lambda: SimpleNamespace(n=0, lock=threading.Lock()), lambda s: setattr(s, "n", 1), lambda s: s.n),
    "slots": (Slotted, lambda s: setattr(s, "count", 1), repr),
    "closure": (counter, lambda s: s(1), lambda s: s(0)),
    "partial": (lambda: partial(counter()), lambda s: s(1), lambda s: s(0)),
    "array": (lambda: (np.zeros(2),), lambda s: s[0].fill(1), lambda s: s[0].tolist()),
    "tensor": (lambda: torch.zeros(2), lambda s: s.add_(1), torch.Tensor.tolist),
    "resized tensor": (lambda: torch.zeros(2), lambda s: s.resize_(9).fill_(1), torch.Tensor.tolist),
    "layer": (lambda: nn.BatchNorm1d(2), lambda s: s(torch.rand(3, 2)), lambda s: s.running_mean.tolist()),
    "torch's generator": (torch.Generator, lambda s: torch.rand(1, generator=s), lambda s: s.get_state().tolist()),
    "NumPy's generator": (np.random.default_rng, lambda s: s.random(), lambda s: s.bit_generator.state),
    "Python's generator": (random.Random, lambda s: s.random(), lambda s: s.getstate()),
}


@pytest.mark.parametrize("kind", STATE)
def test_a_copy_starts_from_the_same_state_and_changes_apart_at_any_depth(kind):
    make, change, read = STATE[kind]
    module, state = Net(), make()
    module.held, before = {"deep": [state]}, read(state)
    (copied,) = copy_of(module).held["deep"]
    assert read(copied) == before
    change(copied)
    assert read(state) == before != read(copied)


def test_noise_queues_and_data_sets_are_shared():
    module = Net()
    module.held = [NoiseSource(), queue.Queue(), points(4)]
    twin = copy_of(module)
    assert twin.held is not module.held
    assert all(one is other for one, other in zip(twin.held, module.held, strict=True))


def test_a_method_of_a_list_leads_to_the_copy_s_list():
    module = Net()
    module.seen = []
    module.note = module.seen.append
    twin = copy_of(module)
    twin.note(1)
    assert (twin.seen, module.seen) == ([1], [])


def test_a_kept_loss_is_copied_without_its_graph():
    module = Net()
    module.losses = [module(torch.ones(4)).sum()]
    (loss,) = copy_of(module).losses
    assert (loss, loss.grad_fn) == (module.losses[0], None)


def test_a_copy_s_closures_use_its_own_layers():
    module = Net()
    layer, bias = module.network[0].forward, module.network[2].bias
    module.run = lambda inputs, *, scale=2: scale * (module(inputs).sum() + layer(inputs).sum() + bias.sum())
    twin = copy_of(module)
    twin.run(torch.ones(4)).backward()
    assert all(parameter.grad is None for parameter in module.parameters())
    assert twin.network[2].bias.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize("kind", STATE)
def test_a_change_is_undone_at_any_depth_and_after_an_error(kind):
    make, change, read = STATE[kind]
    module, state = Net(), make()
    module.held, before = {"deep": [state]}, read(state)

    def change_and_fail():
        with restored(module):
            change(state)
            assert read(state) != before
            raise KeyError

    with pytest.raises(KeyError):
        change_and_fail()
    assert read(state) == before


def test_a_parameter_s_own_memory_and_gradient_are_never_touched():
    layer = nn.Linear(2, 1)
    memory, values, gradient = layer.weight.data, layer.weight.tolist(), torch.ones(1, 2)
    layer.weight.grad = gradient
    with restored(layer):
        layer(torch.ones(2)).backward()
        layer.requires_grad_(False).weight.zero_()
        assert memory.tolist() == values
    assert (layer.weight.data_ptr(), layer.weight.requires_grad, layer.bias.grad) == (memory.data_ptr(), True, None)
    assert layer.weight.grad is gradient
    assert gradient.tolist() == [[1, 1]]


def test_noise_and_queues_are_not_wound_back():
    module = Net()
    module.noise, module.jobs = NoiseSource(), queue.Queue()
    module.noise.key()
    with restored(module):
        drawn = module.noise.key()
        module.jobs.put(1)
    assert module.noise.key() != drawn
    assert module.jobs.qsize() == 1


def test_large_data_is_not_duplicated_and_small_state_beside_it_is_kept():
    holder = SimpleNamespace(scans=[np.zeros(2**23, "u1") for _ in range(64)], mean=np.zeros(3))
    tracemalloc.start()
    with restored(Net(), holder):
        holder.mean += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 70 * 2**20
    assert not holder.mean.any()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_data_does_not_crowd_out_the_module_s_own_state_and_a_large_index_is_not_walked():
    module = Net(torch.jit.script(nn.BatchNorm1d(4)))
    module.total = torch.zeros(256, 256)
    data = SimpleNamespace(scans=[np.zeros(50_000, "u1") for _ in range(1500)])
    data.index = {patient: [{"slice": number} for number in range(100)] for patient in range(1000)}
    with restored(module, data) as held:
        module.total += 1
        module(torch.rand(3, 4))
        module.eval().network.weight.data.zero_()
    assert len(held) < 12_000
    assert not module.total.any()
    assert (module.network.training, module.network.running_mean.any(), module.network.weight.all()) == (True, 0, 1)
