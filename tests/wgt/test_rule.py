from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Net, flat, loader, on_ranks, points, trainer
from wgt.reference import OPTIMIZERS, LeastSquares, follow_exact_steps, follow_the_paper, gradients, optimum, staggered

from lightning_wgt import DivergenceError, LateDecay, PowerDecay, Simulator, UsageError, WGTStrategy
from lightning_wgt.peers import distributed
from lightning_wgt.wgt import agent as agent_module
from lightning_wgt.wgt.rule import Gains
from lightning_wgt.wgt.topology import NAMES, Topology

STEPS = 12
LOPSIDED = [[(0, 1), (1, 2), (0, 2)], [(2, 3), (3, 0), (1, 0)]]


def documented(agents, optimizer, mixing="staggered"):
    """A and B on the default graph, and how far the gains lie above those of the two equations."""
    is_staggered = mixing == "staggered" and agents > 2
    if optimizer in ("sgd", "decayed"):
        return {"matrices": staggered(1 / 8)} if is_staggered else {}
    fresh = 0.405 if optimizer == "momentum" and agents < 64 else 0
    return {"matrices": staggered(1 / 2), "extra": (0.15, fresh)} if is_staggered else {"extra": (0.2, fresh)}


def fit_with_each_optimizer(rank, ranks, strategy="wgt", names=tuple(OPTIMIZERS)):
    seen = {}
    for name in names:
        module = LeastSquares(name)
        built = strategy if isinstance(strategy, str) else WGTStrategy(**strategy)
        trainer(strategy=built, devices=ranks, max_steps=STEPS).fit(module, loader(batch_size=1))
        seen[name] = module.seen | {"final": flat(module)}
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "mixing"), [(1, "auto"), (2, "auto"), (3, "staggered"), (4, "auto")])
def test_real_processes_follow_the_reference(ranks, mixing):
    strategy = "wgt" if mixing == "auto" else {"mixing": mixing}
    results, decay = on_ranks(ranks, fit_with_each_optimizer, ranks, strategy), LateDecay(STEPS)
    weights = np.array([decay(step) for step in range(STEPS)])
    assert weights[-1] <= weights[0] / 3
    for name in OPTIMIZERS:
        x, y, gradient, final = (
            np.stack([result[name][part] for result in results], axis=-2) for part in ("x", "y", "gradient", "final")
        )
        if mixing == "auto":
            expected = follow_exact_steps(ranks, STEPS, decay, name, (1, 3, 5, 7, 9) if ranks > 2 else (), 0.4)
        else:
            expected = follow_the_paper(ranks, STEPS, decay, name, **documented(ranks, name))
        np.testing.assert_allclose(x, expected, rtol=1e-9, atol=1e-11)
        np.testing.assert_allclose(final, np.tile(expected[-1].mean(axis=0), (ranks, 1)), rtol=1e-9)
        if name != "decayed":
            np.testing.assert_allclose(y.sum(axis=1), weights[:, None] * gradient.sum(axis=1), atol=1e-11)


def lopsided_matrices(agents, step):
    edges = np.eye(agents)
    for sender, receiver in LOPSIDED[step % 2]:
        edges[receiver, sender] = 1
    return edges / edges.sum(axis=1, keepdims=True), edges / edges.sum(axis=0)


def fit_with_own_step_sizes(rank, topology, by_nccl_rules):
    if by_nccl_rules:
        distributed._follows_nccl_rules = lambda: True
    options = {"topology": topology, "decay": PowerDecay(0.7, 3), "step_sizes": [1, 0.5, 2, 1.5]}
    return fit_with_each_optimizer(rank, 4, options | {"mixing": "staggered"}, ["sgd"])["sgd"]["x"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "matrices", "by_nccl_rules"),
    [
        (LOPSIDED, lopsided_matrices, False),
        (LOPSIDED, lopsided_matrices, True),
        ("one_peer_exponential", staggered(1 / 8), True),
    ],
)
def test_a_changing_directed_graph_with_own_step_sizes(topology, matrices, by_nccl_rules):
    expected = follow_the_paper(4, STEPS, lambda k: (1 + k / 3) ** -0.7, "sgd", matrices, [1, 0.5, 2, 1.5])
    x = np.stack(on_ranks(4, fit_with_own_step_sizes, topology, by_nccl_rules), axis=1)
    np.testing.assert_allclose(x, expected, rtol=1e-9, atol=1e-11)


def collectives_between_batches(rank):
    calls, marks = [], []
    for name in ("all_reduce", "broadcast", "barrier", "all_gather", "broadcast_object_list", "all_gather_object"):
        original = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, _f=original, _n=name, **k: (calls.append(_n), _f(*a, **k))[1])

    class Marking(Net):
        def on_train_batch_start(self, *args):
            marks.append(len(calls))

    trainer(strategy="wgt", devices=3, max_epochs=1).fit(Marking(), loader(points(300)))
    return marks, calls


@pytest.mark.slow
def test_no_global_step_between_batches_and_no_pickles():
    for marks, calls in on_ranks(3, collectives_between_batches):
        assert len(marks) == 13
        assert marks[0] == marks[-1] > 0
        assert not any("object" in name for name in calls)


def simulate(agents, steps, optimizer="sgd", **options):
    simulator = Simulator(LeastSquares(), OPTIMIZERS[optimizer], agents, steps=steps, **options)
    for _ in range(steps):
        simulator.step(lambda agent, model: model.loss(agent))
    return simulator


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("agents", [5, 64])
@pytest.mark.parametrize("mixing", ["staggered", "equal"])
def test_the_simulator_follows_the_two_equations(agents, optimizer, mixing):
    x = np.stack([flat(model) for model in simulate(agents, 8, optimizer, mixing=mixing).models])
    expected = follow_the_paper(agents, 8, LateDecay(8), optimizer, **documented(agents, optimizer, mixing))
    np.testing.assert_allclose(x, expected[-1], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("options", "gossip", "put_off"),
    [({}, range(2, 18, 2), 0.4), ({"decay": LateDecay(20)}, range(2, 18, 2), 0), ({"topology": "complete"}, (), 0)],
)
def test_the_simulator_takes_exact_steps_as_the_reference_does(optimizer, options, gossip, put_off):
    x = np.stack([flat(model) for model in simulate(5, 20, optimizer, **options).models])
    expected = follow_exact_steps(5, 20, LateDecay(20), optimizer, gossip, put_off)
    np.testing.assert_allclose(x, expected[-1], rtol=1e-9, atol=1e-11)


def test_a_run_of_unknown_length_gossips_from_step_50_on():
    simulator, apart = Simulator(LeastSquares(), OPTIMIZERS["sgd"], 3), []
    for _ in range(54):
        simulator.step(lambda agent, model: model.loss(agent))
        apart.append(simulator.consensus_distance() > 1e-12)
    assert np.flatnonzero(apart).tolist() == [50, 52]


def test_a_large_model_averages_its_gradients_in_fewer_bytes_than_gossip_sends():
    def sent(**options):
        simulator = Simulator(torch.nn.Linear(1024, 1024), torch.optim.Adam, 4, steps=9, **options)
        for _ in range(2):
            before = simulator.bytes_sent
            simulator.step(lambda agent, model: agent * model.weight.sum() + model.bias.sum())
        return (simulator.bytes_sent - before) / (4 * 4 * 1024 * 1025)

    assert (sent(), sent(mixing="staggered")) == pytest.approx((1.5, 2), abs=0.01)


@pytest.mark.parametrize(
    ("optimizer", "mixing", "steps", "warm_up"),
    [
        ("momentum", "staggered", 60, 6),
        ("momentum", "staggered", None, 45),
        ("momentum", "equal", None, 1),
        ("adam", "staggered", None, 1),
        ("sgd", "staggered", None, 1),
    ],
)
def test_staggered_sgd_with_momentum_warms_up_for_at_most_a_tenth_of_the_run(optimizer, mixing, steps, warm_up):
    simulator = Simulator(LeastSquares(), OPTIMIZERS[optimizer], 5, steps=steps, mixing=mixing)
    for _ in range(50):
        simulator.step(lambda agent, model: model.loss(agent))
    expected = follow_the_paper(5, 50, lambda _: 1, optimizer, warm_up=warm_up, **documented(5, optimizer, mixing))
    np.testing.assert_allclose([flat(model) for model in simulator.models], expected[-1], rtol=1e-6)


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_on_a_long_ring_the_two_equations_hold_for_the_momentum(optimizer):
    ring = (np.eye(8) + np.roll(np.eye(8), 1, axis=0)) / 2
    x = np.stack([flat(model) for model in simulate(8, 8, optimizer, topology="ring").models])
    expected = follow_the_paper(8, 8, LateDecay(8), optimizer, lambda *_: (ring, ring))
    np.testing.assert_allclose(x, expected[-1], rtol=1e-9, atol=1e-11)


def disagreement(topology, agents, momentum, mixing="equal"):
    """After 60 steps on gradients that differ between the agents and never change."""
    model, make = torch.nn.Linear(1, 1, dtype=torch.float64), partial(torch.optim.SGD, lr=1e-3, momentum=momentum)
    simulator = Simulator(model, make, agents, topology=topology, decay=1.0, mixing=mixing)
    for _ in range(60):
        simulator.step(lambda agent, model: agent**2 * model.bias.sum())
    return (
        np.std(
            [
                own.state[model.bias]["momentum_buffer"].item()
                for own, model in zip(simulator.optimizers, simulator.models, strict=True)
            ]
        )
        / agents**2
    )


@pytest.mark.parametrize("momentum", [0.5, 0.9, 0.95])
@pytest.mark.parametrize(("topology", "agents"), [("one_peer_exponential", 8), ("ring", 8), ("complete", 3)])
def test_brisk_gains_are_taken_only_where_they_settle_sooner(monkeypatch, topology, agents, momentum):
    chosen = disagreement(topology, agents, momentum)
    monkeypatch.setattr(agent_module, "gains_for", lambda _, momentum, normalised: Gains.plain(momentum))
    plain = disagreement(topology, agents, momentum)
    if topology == "ring" or momentum == 0.5:
        assert chosen == plain
    else:
        assert chosen < plain / 3


@pytest.mark.parametrize("momentum", [0.3, 0.8, 0.9])
@pytest.mark.parametrize("agents", [3, 4, 7, 16])
def test_staggered_agents_settle(agents, momentum):
    assert disagreement("one_peer_exponential", agents, momentum, "staggered") < 1e-3


def test_staggering_bears_a_larger_step_on_sites_that_differ():
    def error(mixing):
        simulator = simulate(8, 40, decay=1.0, mixing=mixing, step_sizes=[10] * 8)
        return np.linalg.norm(flat(simulator.average()) - optimum(8)) + simulator.consensus_distance()

    assert error("staggered") < 0.5 < 2 < error("equal")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"topology": name, "decay": 1.0} for name in NAMES),
        {"topology": nx.cycle_graph(4), "decay": 1.0},
        {"topology": LOPSIDED, "decay": 1.0, "mixing": "random", "seed": 0, "step_sizes": [1, 0.5, 1.2, 0.8]},
        {"decay": PowerDecay(0.5, 300)},
        {"decay": 1.0, "mixing": "staggered"},
        *({"wire_bits": bits, "decay": 1.0, "topology": name} for bits in (4, 2) for name in NAMES),
        {"wire_bits": 2, "decay": 1.0, "topology": LOPSIDED},
        {"topology": LOPSIDED, "decay": 1.0, "optimizer": "momentum"},
    ],
)
def test_agents_reach_the_optimum(options):
    simulator = simulate(4, 500, **options)
    tolerance = 1e-6 if options["decay"] == 1.0 else 2e-3
    np.testing.assert_allclose(flat(simulator.average()), optimum(4), atol=tolerance)
    assert simulator.consensus_distance() < 10 * tolerance


@pytest.mark.slow
@given(
    st.integers(2, 7),
    st.sampled_from(NAMES),
    st.sampled_from([32, 16, 8, 4, 2]),
    st.sampled_from(["auto", "staggered", "equal", "random"]),
    st.sampled_from(["sgd", "momentum", "adam"]),
)
def test_the_sum_of_y_is_conserved_on_any_wire(agents, topology, bits, mixing, optimizer):
    decay = PowerDecay(0.8)
    simulator = Simulator(
        LeastSquares(),
        OPTIMIZERS[optimizer],
        agents,
        topology=topology,
        decay=decay,
        wire_bits=bits,
        mixing=mixing,
        seed=1,
    )
    for step in range(5):
        expected = decay(step) * gradients(np.stack([flat(model) for model in simulator.models])).sum(axis=0)
        simulator.step(lambda agent, model: model.loss(agent))
        np.testing.assert_allclose(sum(model.x.grad for model in simulator.models), expected, atol=1e-10)


def test_decay_costs_no_bytes():
    plain, decayed = (simulate(4, 10, decay=decay, mixing="staggered") for decay in (1.0, PowerDecay()))
    assert plain.bytes_sent == decayed.bytes_sent == 4 * 10 * 2 * 5 * 8


def test_divergence_says_what_to_change():
    with pytest.raises(DivergenceError, match="Lower the learning rate"):
        simulate(8, 100, topology="ring", step_sizes=[30] * 8)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ([(0, 1), (1, 2)], "from rank 2 ever reaches rank 0"),
        ([[(0, 1)], [(1, 0)]], "not strongly connected"),
        ([(0, 3)], "names 3"),
        ("star", "no topology"),
        (7, "must be"),
    ],
)
def test_a_bad_topology_is_refused(topology, message):
    with pytest.raises(UsageError, match=message):
        Topology.build(topology, 3)


def test_news_takes_log_n_steps_on_the_default_graph():
    assert [Topology.build(name, 8).reach for name in NAMES] == [3, 3, 7, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 0},
        {"decay": "fast"},
        {"timeout": 5},
        {"mixing": "x"},
        {"wire_bits": 3},
        {"step_sizes": [-1]},
        {"site_weights": "x"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        WGTStrategy(**options)
