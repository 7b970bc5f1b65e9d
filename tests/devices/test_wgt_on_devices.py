"""WGT on a device gives what it gives on the CPU, and its steps do not make the host wait."""

import numpy as np
import pytest
import torch
from devices.targets import WaitsInEachStep, count_waits, on_each_device, on_one_stand_in_and_cuda, on_the_cpu, weights
from lightning.pytorch.callbacks import EMAWeightAveraging
from support import Net, flat, loader, points
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_wgt import DivergenceError, Simulator, WGTStrategy
from lightning_wgt.wgt.messages.wire import BITS

pytestmark = pytest.mark.slow
TOLERANCES = {32: 1e-4, 16: 1e-3, 8: 0.05, 4: 0.1, 2: 0.3}


def tolerance(target, wire_bits):
    """A GPU's last bit can tip a value to the next of a message's few levels. The stand-in rounds as the CPU does."""
    return TOLERANCES[wire_bits] if target.type == "cuda" else 1e-4


def steps_for(wire_bits):
    """A run of more than 20 steps also reads the result of a check for divergence."""
    return 22 if wire_bits == 32 else 5


def network(layers=1):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(4, 3))


def momentum(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def simulate(target):
    inputs, labels = (tensor.to(target.device) for tensor in points().tensors)
    count_waits(target)
    found = {}
    for wire_bits in BITS:
        simulator = Simulator(network().to(target.device), momentum, 3, wire_bits=wire_bits)
        target.waits.clear()
        for _ in range(steps_for(wire_bits)):
            simulator.step(lambda agent, model: cross_entropy(model(inputs[agent::3]), labels[agent::3]))
        found[wire_bits] = list(target.waits), weights(simulator.average()), simulator.consensus_distance()
    return found


@on_each_device
def test_the_simulator_gives_the_cpu_s_results_without_a_wait(target):
    for wire_bits, (waits, average, distance) in target.run(simulate).items():
        _, expected, expected_distance = on_the_cpu(simulate)[wire_bits]
        assert waits == []
        np.testing.assert_allclose(average, expected, atol=tolerance(target, wire_bits))
        assert distance == pytest.approx(expected_distance, abs=tolerance(target, wire_bits))


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


def fit(target, rank):
    found = {}
    for layers, wire_bits in enumerate(BITS, start=1):
        module, counter, size = Validated(network(min(layers, 3)), momentum), WaitsInEachStep(target), 4 * layers
        options = {"devices": 2, "use_distributed_sampler": False, "max_epochs": 1, "callbacks": [counter]}
        fitting = target.trainer(strategy=WGTStrategy(wire_bits=wire_bits), **options)
        fitting.fit(module, loader(points(steps_for(wire_bits) * size, seed=rank), size), loader())
        found[wire_bits] = counter.steps, weights(module), float(fitting.callback_metrics["loss"])
    return found


@on_each_device
def test_two_ranks_give_the_cpu_s_results_and_wait_only_to_log(target):
    for found, expected in zip(target.on_ranks(2, fit), on_the_cpu(fit, ranks=2), strict=True):
        for wire_bits, (steps, average, loss) in found.items():
            assert steps[1:-1] == [[]] * (steps_for(wire_bits) - 2)
            assert len(steps[-1]) <= 4, steps[-1]
            np.testing.assert_allclose(average, expected[wire_bits][1], atol=tolerance(target, wire_bits))
            assert loss == pytest.approx(expected[wire_bits][2], abs=tolerance(target, wire_bits))


class Broadcasting(Net):
    def on_train_end(self):
        own = torch.full((2,), self.global_rank + 1.0)
        received = self.trainer.strategy.broadcast({"device": own.to(self.device), "host": [own]})
        assert (received["device"].device, received["host"][0].device) == (self.device, own.device)
        assert received["device"].tolist() == received["host"][0].tolist() == [1, 1]


def average_and_resume(target, rank):
    def fitted(steps, **options):
        module, average = Broadcasting(network(), momentum), EMAWeightAveraging(device="cpu", decay=0.5)
        settings = {"devices": 2, "use_distributed_sampler": False, "max_steps": steps, "callbacks": [average]}
        fitting = target.trainer(strategy=WGTStrategy(), **settings)
        fitting.fit(module, loader(points(32, seed=rank)), **options)
        fitting.save_checkpoint(f"{target.type}{steps}.ckpt")
        return weights(module)

    return fitted(4), fitted(8, ckpt_path=f"{target.type}4.ckpt")


@on_one_stand_in_and_cuda
def test_weight_averaging_broadcasts_and_checkpoints_reach_the_device(target):
    found = target.on_ranks(2, average_and_resume)
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found, on_the_cpu(average_and_resume, ranks=2), atol=1e-5)


class Repairing(Net):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad.nan_to_num_()


def fit_and_repair(target, rank):
    data, module = points(80), Repairing()
    data.tensors[0][8 * 3] = torch.nan
    target.trainer(strategy=WGTStrategy(), devices=1, max_epochs=1).fit(module, loader(data))
    return flat(module)


@on_one_stand_in_and_cuda
def test_a_module_may_repair_its_gradients_before_they_are_judged(target):
    assert np.isfinite(target.on_ranks(1, fit_and_repair)).all()


def fit_with_nan(target, rank):
    data = points(8 * 30, seed=rank)
    data.tensors[0][8 * 3] *= torch.nan if rank == 1 else 1
    options = {"devices": 2, "use_distributed_sampler": False, "max_epochs": 1}
    target.trainer(strategy=WGTStrategy(), **options).fit(Net(network()), loader(data))


@on_one_stand_in_and_cuda
def test_the_rank_with_nan_in_its_data_is_named_and_no_other(target):
    first, second = target.on_ranks(2, fit_with_nan, may_fail=True)
    assert (second.kind, "gradient on rank 1 are NaN" in second.message) == ("DivergenceError", True), second
    assert (first.kind, "rank 1" in first.message) == ("PeerError", True), first


def blow_up(target):
    simulator = Simulator(nn.Linear(1, 1).to(target.device), lambda parameters: torch.optim.SGD(parameters, 10.0), 2)
    with pytest.raises(DivergenceError, match=r"by step 10 a parameter had reached \d"):  # noqa: PT012
        for _ in range(200):
            simulator.step(lambda _, model: model.weight.square().sum())


@on_one_stand_in_and_cuda
def test_divergence_is_noticed_although_the_host_does_not_wait(target):
    target.run(blow_up)
