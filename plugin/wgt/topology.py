"""Who sends to whom at each step, and with what weights."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import networkx as nx
import numpy as np

from lightning_wgt.errors import UsageError

Edges = frozenset[tuple[int, int]]
NAMES = ("one_peer_exponential", "exponential", "ring", "complete")


@dataclass(frozen=True)
class Links:
    """One agent's row of A and column of B at one step, without the diagonal, which is what is left of 1."""

    pull: dict[int, float]
    """The weight of each in-neighbour's x."""
    push: dict[int, float]
    """The share of y for each out-neighbour."""
    receivers: list[int]
    """The out-neighbours that are sent x."""


@dataclass(frozen=True)
class Everyone:
    """Each agent sends to all others. Unlike a complete `Topology` it lists no edges, so it suits many agents."""

    agents: int
    reach = 1

    def senders(self, agent: int, step: int) -> list[int]:
        return [peer for peer in range(self.agents) if peer != agent]

    receivers = senders


@dataclass(frozen=True)
class Topology:
    """One period of directed graphs. An edge (j, i) means that j sends to i."""

    agents: int
    graphs: tuple[Edges, ...]
    staggered: bool = False
    """Whether y takes the links that x took a step earlier, and a neighbour's x counts twice an agent's own.

    Both keep an agent's own step from coming straight back to it, which makes sites with different data oscillate.
    """
    gossip_steps: range | None = None
    """The steps that use the graphs, or None for all. The others take the exact average of all agents."""

    @classmethod
    def build(cls, description: Any, agents: int, mixing: str = "equal") -> "Topology":
        """From a name, a networkx graph, an edge list, or a list of graphs or edge lists that repeats."""
        if isinstance(description, str):
            graphs = _named(description, agents)
        elif isinstance(description, nx.Graph) or _is_edge_list(description):
            graphs = [_edges(description, agents)]
        elif isinstance(description, Sequence):
            graphs = [_edges(graph, agents) for graph in description]
        else:
            raise UsageError(
                f"topology must be a name, a networkx graph, an edge list or a list of them: {description!r}."
            )
        union = nx.DiGraph([edge for graph in graphs for edge in graph])
        union.add_nodes_from(range(agents))
        if not nx.is_strongly_connected(union):
            sink = min(next(nx.attracting_components(union)))
            cut_off = min(set(union) - nx.descendants(union, sink) - {sink})
            raise UsageError(
                f"The topology is not strongly connected over one period: nothing from rank {sink} ever reaches "
                f"rank {cut_off}. Add edges so that every rank reaches every other."
            )
        is_default = isinstance(description, str) and len(graphs) > 1
        return cls(agents, tuple(graphs), is_default and mixing in ("auto", "staggered"))

    def on_links(self, has_link: Callable[[int, int], bool]) -> "Topology":
        """This topology if all its edges are links. Otherwise a single graph, with two hops for each missing link."""
        edges, ranks = frozenset().union(*self.graphs), range(self.agents)
        if all(has_link(*edge) for edge in edges):
            return self
        usable = {edge for edge in edges if has_link(*edge)}
        for sender, receiver in edges - usable:
            relays = [rank for rank in ranks if has_link(sender, rank) and has_link(rank, receiver)]
            relay = relays[(sender + receiver) % len(relays)]
            usable |= {(sender, relay), (relay, receiver)}
        return Topology(self.agents, (frozenset(usable),))

    def require_links(self, has_link: Callable[[int, int], bool]) -> None:
        """Refuse a topology with an edge between two ranks that cannot reach each other."""
        for sender, receiver in sorted(frozenset().union(*self.graphs)):
            if not has_link(sender, receiver):
                raise UsageError(
                    f"WGT's topology has rank {sender} send to rank {receiver}, but these two have no link. Give "
                    "WGTStrategy a topology= whose edges all join linked ranks."
                )

    @cached_property
    def of_shares(self) -> "Topology":
        """The topology over which the shares of y are sent."""
        return replace(self, graphs=self.graphs[-1:] + self.graphs[:-1], staggered=False) if self.staggered else self

    @cached_property
    def of_any_message(self) -> "Topology | Everyone":
        """Who checks at each step that the other is at the same step."""
        if self.averages_gradients:
            return Everyone(self.agents)
        return Topology(self.agents, tuple(map(frozenset.union, self.graphs, self.of_shares.graphs)))

    @cached_property
    def is_complete(self) -> bool:
        """Whether every agent hears all others at every step."""
        return all(len(graph) == self.agents * (self.agents - 1) for graph in self.graphs)

    @property
    def averages_gradients(self) -> bool:
        """Whether no step gossips. Then y is simply the mean gradient, and the agents never part."""
        return self.gossip_steps is not None and not self.gossip_steps

    def is_exact(self, step: int) -> bool:
        return self.gossip_steps is not None and step not in self.gossip_steps

    @property
    def neighbour_weight(self) -> float:
        """What a received x counts beside the agent's own, unless the weights are random."""
        return 2.0 if self.staggered else 1.0

    def senders(self, agent: int, step: int) -> list[int]:
        return [] if self.is_exact(step) else self._neighbours[step % len(self.graphs)][agent][0]

    def receivers(self, agent: int, step: int) -> list[int]:
        return [] if self.is_exact(step) else self._neighbours[step % len(self.graphs)][agent][1]

    def links(self, agent: int, step: int, seed: int | None = None) -> Links:
        """Fixed weights, or with a seed random ones that stay within a factor of three of each other."""
        generator = None if seed is None else np.random.default_rng([seed, agent, step])

        def weights(peers: list[int], each: float) -> dict[int, float]:
            fixed = np.array([1.0] + [each] * len(peers))
            raw = fixed if generator is None else generator.uniform(0.5, 1.5, len(fixed))
            return dict(zip(peers, (raw[1:] / raw.sum()).tolist(), strict=True))

        pull = weights(self.senders(agent, step), self.neighbour_weight)
        return Links(pull, weights(self.of_shares.receivers(agent, step), 1.0), self.receivers(agent, step))

    def matrices(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A and B with the fixed weights."""
        a, b = np.zeros((2, self.agents, self.agents))
        for agent in range(self.agents):
            links = self.links(agent, step)
            a[agent, list(links.pull)] = list(links.pull.values())
            b[list(links.push), agent] = list(links.push.values())
        return a + np.diag(1 - a.sum(axis=1)), b + np.diag(1 - b.sum(axis=0))

    @cached_property
    def reach(self) -> int:
        """The most steps that a message takes to get from any agent to all others."""
        hears = [self.matrices(step)[0] > 0 for step in range(len(self.graphs))]
        longest = 0
        for start in range(len(hears)):
            informed, steps = np.eye(self.agents, dtype=bool), 0
            while not informed.all():
                informed = hears[(start + steps) % len(hears)] @ informed
                steps += 1
            longest = max(longest, steps)
        return longest

    @property
    def digest(self) -> str:
        edges = [sorted(graph) for graph in self.graphs + self.of_shares.graphs]
        return hashlib.sha256(repr(edges).encode()).hexdigest()[:12]

    @cached_property
    def _neighbours(self) -> list[list[tuple[list[int], list[int]]]]:
        table: list[list[tuple[list[int], list[int]]]] = [[([], []) for _ in range(self.agents)] for _ in self.graphs]
        for neighbours, graph in zip(table, self.graphs, strict=True):
            for sender, receiver in sorted(graph):
                neighbours[receiver][0].append(sender)
                neighbours[sender][1].append(receiver)
        return table


def check_name(name: str) -> str:
    spelled = name.lower().replace("-", "_").replace(" ", "_")
    if spelled not in NAMES:
        raise UsageError(f"There is no topology called {name!r}. Use one of {', '.join(NAMES)}, or give a graph.")
    return spelled


def _named(name: str, agents: int) -> list[Edges]:
    powers = [2**power for power in range((agents - 1).bit_length())]
    hops_by_step = {
        "one_peer_exponential": [[hop] for hop in powers] or [[]],
        "exponential": [powers],
        "ring": [[1]],
        "complete": [list(range(1, agents))],
    }[check_name(name)]
    return [_edges([(i, (i + hop) % agents) for hop in hops for i in range(agents)], agents) for hops in hops_by_step]


def _is_edge_list(description: Any) -> bool:
    return isinstance(description, Sequence | set | frozenset | np.ndarray) and all(
        isinstance(edge, Sequence | np.ndarray) and len(edge) == 2 and all(isinstance(end, Integral) for end in edge)
        for edge in description
    )


def _edges(graph: Any, agents: int) -> Edges:
    if isinstance(graph, nx.Graph):
        nodes, edges = set(graph), list(graph.to_directed().edges())
    elif _is_edge_list(graph):
        nodes, edges = {end for edge in graph for end in edge}, graph
    else:
        raise UsageError(
            f"Each graph of a topology must be a networkx graph or a list of (sender, receiver): {graph!r}."
        )
    if unknown := nodes - set(range(agents)):
        raise UsageError(f"The topology names {unknown.pop()!r}, but the ranks are 0 to {agents - 1}.")
    return frozenset((int(sender), int(receiver)) for sender, receiver in edges if sender != receiver)
