"""What crosses the links: rounded values, differences, exact averages, and shares that are sent late."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import flat, loader, on_ranks, trainer
from wgt.reference import OPTIMIZERS, LeastSquares, follow_exact_steps, follow_the_paper, staggered

from lightning_wgt import LateDecay, Simulator, WGTStrategy
from lightning_wgt.peers import distributed
from lightning_wgt.wgt import agent as agent_module
from lightning_wgt.wgt.messages import average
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


def fits_of_two(rank, folder):
    def change_the_rate(fitting, *_):
        if rank and fitting.global_step == 5:
            fitting.optimizers[0].param_groups[0]["lr"] = 0.01

    def nudge(fitting, module, *_):
        module.x.data += rank * (fitting.global_step == 3)

    agent_module._REALIGN_EVERY = 10
    saving = [ModelCheckpoint(folder, name, every_n_train_steps=8) for name in ("same", "tracked")]
    return {
        name: (np.stack(module.seen["x"]), {(message.kind, message.step) for message in messages})
        for name, (module, messages) in {
            "same": fit(2, "adam", callbacks=saving[:1]),
            "same, resumed": fit(2, "adam", resume=folder / "same.ckpt"),
            "tracked": fit(2, "adam", mixing="equal", callbacks=saving[1:]),
            "tracked, resumed": fit(2, "adam", resume=folder / "tracked.ckpt"),
            "own rates": fit(2, "sgd", step_sizes=[1, 2]),
            "late": fit(2, callbacks=[LambdaCallback(on_train_batch_start=change_the_rate)]),
            "nudged": fit(2, callbacks=[LambdaCallback(on_train_batch_start=nudge)]),
        }.items()
    }


@pytest.mark.slow
def test_two_ranks_send_only_their_gradients_while_they_take_the_same_steps(tmp_path):
    first, second = on_ranks(2, fits_of_two, tmp_path)

    def steps_with(kind, name):
        return sorted(step for sent, step in first[name][1] if sent == kind)

    assert (steps_with("x", "same"), steps_with("y", "same")) == ([0, 10], [])
    assert steps_with("x", "late") == [0, *range(5, STEPS)]
    for name in first:
        apart = np.flatnonzero((first[name][0] != second[name][0]).any(axis=1)).tolist()
        assert name.startswith("tracked") or apart == (list(range(3, 10)) if name == "nudged" else []), name
    for name in ("same", "tracked"):  # A resumed run goes on in the way in which it began.
        assert np.array_equal(first[name][0][8:], first[f"{name}, resumed"][0])
    expected = follow_exact_steps(2, STEPS, lambda _: 1, "sgd", step_sizes=[1, 2])
    np.testing.assert_allclose(first["own rates"][0], expected[:, 0], rtol=1e-9)


def fits_in_slices(rank, by_nccl_rules):
    distributed._follows_nccl_rules, average._BYTES_WORTH_A_HOP = lambda: by_nccl_rules, 0
    module, messages = fit(3)
    agent_module._BYTES_RECEIVED_AHEAD = 0
    return module.seen, messages, fit(3)[0].seen["x"], fit(3, "adam", topology="complete")[0].seen["x"]


@pytest.mark.slow
@pytest.mark.parametrize("by_nccl_rules", [False, True])
def test_averages_in_slices_are_exact_and_give_a_listener_every_gradient(by_nccl_rules):
    """`Leakage` relies on the second."""
    seen, messages, unannounced, complete = zip(*on_ranks(3, fits_in_slices, by_nccl_rules), strict=True)
    gossip = (1, 3, 5, 7, 9)
    for x, expected in (
        ([own["x"] for own in seen], follow_exact_steps(3, STEPS, lambda _: 1, "momentum", gossip)),
        (unannounced, follow_exact_steps(3, STEPS, lambda _: 1, "momentum", gossip)),
        (complete, follow_exact_steps(3, STEPS, lambda _: 1, "adam")),
    ):
        np.testing.assert_allclose(np.stack(x, axis=1), expected, rtol=1e-9, atol=1e-11)
    heard, held, gained = {(m.kind, m.step, m.outgoing): m.values for m in messages[0]}, 0, 0
    for step, gradient in enumerate(seen[0]["gradient"]):
        if step in gossip:
            momentum = (heard["x", step - 1, False] - heard["x", step, True]) / 0.05
        else:
            momentum = heard["y", step, True]
        np.testing.assert_allclose(momentum - 0.9 * held - gained / 4, gradient, atol=1e-11)
        held = heard.get(("y", step, False), momentum)
        gained += held - momentum


def fits_of_three(rank, by_nccl_rules):
    distributed._follows_nccl_rules = lambda: by_nccl_rules
    found = {bits: fit(3, "sgd", wire_bits=bits)[0].seen["x"] for bits in (4, 2)}
    found["warming up"] = fit(3, steps=30, decay=None, mixing="staggered")[0].seen["x"]
    agent_module._BYTES_RECEIVED_AHEAD = 0
    return found | {"large": fit(3, "sgd", mixing="staggered")[0].seen["x"]}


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
