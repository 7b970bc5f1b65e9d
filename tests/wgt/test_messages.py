"""What crosses the links: rounded values, differences, and shares that are left out or sent late."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import flat, loader, on_ranks, trainer
from wgt.reference import OPTIMIZERS, SIZE, LeastSquares, follow_the_paper, optimum, staggered

from lightning_wgt import LateDecay, Simulator, WGTStrategy
from lightning_wgt.peers import distributed
from lightning_wgt.wgt import agent as agent_module
from lightning_wgt.wgt.messages.wire import DifferenceWire, Wire

STEPS = 12


@given(st.integers(1, 700), st.sampled_from([16, 8, 4, 2]), st.floats(1e-15, 1e15), st.sampled_from([1, 5]))
def test_both_ends_read_the_same_from_a_short_message(size, bits, scale, tails):
    values = scale * torch.randn(size) ** tails
    wire = Wire(values, bits)
    message, as_read = wire.encode(values, 0)
    assert message.nbytes == wire.blank(0).nbytes <= size * bits / 8 + size / 64 + 5
    assert torch.equal(wire.decode(message, 0, 0), as_read)
    error = (as_read - values).double()
    if bits == 2:
        assert error.norm() < 0.98 * values.double().norm()
    else:
        assert error.abs().max() <= 0.52 * values.abs().max() / (2 ** (bits - 1) - 1)


def test_two_bits_round_normal_values_nearly_as_well_as_three_levels_can():
    """The least mean squared error of three levels is 0.190 (Max, 1960)."""
    values = torch.randn(100_000)
    assert (Wire(values, 2).encode(values, 0)[1] - values).square().mean() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("bits", [4, 2])
def test_differences_catch_up_with_values_that_stand_still(bits):
    values = 100 + torch.randn(600)
    sender, receiver = (DifferenceWire(values, bits, period=2, first_step=7) for _ in range(2))
    for step in range(7, 80):
        if step < 12:
            values = values + torch.randn(600)
        message, as_read = sender.encode(values, step)
        assert message.nbytes == receiver.blank(step).nbytes == (2400 if step < 9 else 6 + 75 * bits)
        assert torch.equal(receiver.decode(message.clone(), step, 0), as_read)
    torch.testing.assert_close(as_read, values)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_rounded_mixing_keeps_the_mean_of_the_parameters(bits):
    model = torch.nn.Linear(300, 1, dtype=torch.float64)
    simulator = Simulator(model, lambda parameters: torch.optim.SGD(parameters, 0.1), 5, wire_bits=bits, decay=1.0)
    slopes = torch.randn(20, 5, 300, dtype=torch.float64)
    for slope in slopes:
        simulator.step(lambda agent, model, slope=slope: model.weight[0] @ slope[agent])
    expected = model.weight[0] - 0.1 * slopes.mean(dim=1).sum(dim=0)
    torch.testing.assert_close(simulator.average().weight[0], expected, rtol=0, atol=1e-12)


def fit(ranks, name="momentum", *, steps=STEPS, callbacks=(), resume=None, **options):
    """The values of x after each step, and all messages."""
    module, messages = LeastSquares(name), []

    def listen(fitting, _):
        listeners = fitting.strategy._tracking.run.site.listeners
        listeners.append(lambda message: messages.append(message._replace(values=message.values["x"].numpy().copy())))

    callbacks = [LambdaCallback(on_train_start=listen), *callbacks]
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    strategy = WGTStrategy(**{"decay": 1.0} | options)
    fitting = trainer(
        strategy=strategy, devices=ranks, max_steps=steps, callbacks=callbacks, enable_checkpointing=saves
    )
    fitting.fit(module, loader(batch_size=1), ckpt_path=resume)
    return module, messages


def first_share(messages):
    return min((message.step for message in messages if message.kind == "y"), default=None)


def fits_of_two(rank, folder):
    def change_the_rate(fitting, *_):
        if rank and fitting.global_step == 5:
            fitting.optimizers[0].param_groups[0]["lr"] = 0.01

    late = LambdaCallback(on_train_batch_start=change_the_rate)
    saving = [ModelCheckpoint(folder, name, every_n_train_steps=8) for name in ("none", "late")]
    return {
        name: (np.stack(module.seen["x"]), np.stack(module.seen["gradient"]), flat(module), messages)
        for name, (module, messages) in {
            "same": fit(2, callbacks=saving[:1]),
            "same, resumed": fit(2, resume=folder / "none.ckpt"),
            "equal": fit(2, mixing="equal"),
            "adam": fit(2, "adam"),
            "own rates": fit(2, "sgd", step_sizes=[1, 2]),
            "late": fit(2, callbacks=[late, saving[1]]),
            "late, resumed": fit(2, resume=folder / "late.ckpt"),
            "late, to the end": fit(2, "sgd", steps=32, step_sizes=[3, 3], callbacks=[late]),
        }.items()
    }


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return on_ranks(2, fits_of_two, tmp_path_factory.mktemp("two"))


@pytest.mark.slow
@pytest.mark.xdist_group("messages")
def test_shares_are_left_out_only_while_they_cancel(two):
    for fits in two:
        assert {name: first_share(found[-1]) for name, found in fits.items()} == {
            "same": None,
            "same, resumed": None,
            "equal": 0,
            "adam": 0,
            "own rates": 0,
            "late": 5,
            "late, resumed": 8,
            "late, to the end": 5,
        }
        np.testing.assert_allclose(fits["same"][0], fits["equal"][0], rtol=1e-12, atol=1e-14)
        for name in ("same", "late"):
            assert np.array_equal(fits[name][2], fits[f"{name}, resumed"][2])
    x = np.stack([fits["own rates"][0] for fits in two], axis=1)
    np.testing.assert_allclose(x, follow_the_paper(2, STEPS, lambda _: 1, step_sizes=[1, 2]), rtol=1e-9)
    # Without tracking, the ranks would settle where the one with the larger rate counts five times.
    reached = two[0]["late, to the end"][2]
    assert np.linalg.norm(reached - optimum(2)) < np.linalg.norm(reached - optimum(2, [5, 1])) / 2


@pytest.mark.xdist_group("messages")
def test_x_alone_gives_a_listener_the_gradient(two):
    """`Leakage` relies on this where no shares are sent."""
    _, gradients, _, messages = two[0]["same"]
    own, theirs = (np.stack([m.values for m in messages if m.outgoing == side]) for side in (True, False))
    momenta = (np.concatenate([np.ones((1, SIZE)), (own + theirs)[:-1] / 2]) - own) / 0.05
    np.testing.assert_allclose(momenta[1:] - 0.9 * momenta[:-1], gradients[1:], atol=1e-12)


def fits_of_three(rank, by_nccl_rules):
    distributed._follows_nccl_rules = lambda: by_nccl_rules
    found = {bits: fit(3, "sgd", wire_bits=bits)[0].seen["x"] for bits in (4, 2)}
    found["warming up"] = fit(3, steps=30, decay=None)[0].seen["x"]
    agent_module._BYTES_RECEIVED_AHEAD = 0
    return found | {"large": fit(3, "sgd")[0].seen["x"]}


@pytest.mark.slow
@pytest.mark.parametrize("by_nccl_rules", [False, True])
def test_real_processes_with_few_bits_and_with_a_large_model_s_order_of_messages(by_nccl_rules):
    found = on_ranks(3, fits_of_three, by_nccl_rules)
    expected = follow_the_paper(3, STEPS, lambda _: 1, matrices=staggered(1 / 8))
    np.testing.assert_allclose(np.stack([own["large"] for own in found], axis=1), expected, rtol=1e-9, atol=1e-11)
    expected = follow_the_paper(3, 30, LateDecay(30), "momentum", staggered(1 / 2), extra=(0.15, 0.405), warm_up=3)
    np.testing.assert_allclose(np.stack([own["warming up"] for own in found], axis=1), expected, rtol=1e-9, atol=1e-11)
    for bits in (4, 2):
        simulator = Simulator(LeastSquares(), OPTIMIZERS["sgd"], 3, wire_bits=bits, decay=1.0)
        for _ in range(STEPS):
            simulator.step(lambda agent, model: model.loss(agent))
        assert np.array_equal([own[bits][-1] for own in found], [flat(model) for model in simulator.models])
