"""Many agents in one process, running the same code as the strategy."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.peers.group import Messages, Wait
from lightning_wgt.wgt.agent import Agent, RankState
from lightning_wgt.wgt.decay import Decay, resolve_decay
from lightning_wgt.wgt.divergence import CHECK_EVERY, DivergenceWatch
from lightning_wgt.wgt.optimizers import check_optimizer
from lightning_wgt.wgt.options import TrackingOptions
from lightning_wgt.wgt.schedule import with_exact_steps
from lightning_wgt.wgt.topology import Topology

MAX_AGENTS = 64
_Mail = defaultdict[tuple[int, int, int], deque[torch.Tensor]]
"""The messages on their way, by tag, sender and receiver."""


class Simulator:
    """Weighted gradient tracking over copies of `model`, one for each agent.

    Args:
        model: Every agent starts from a copy of it.
        optimizer: Builds an agent's optimiser from its parameters.
        agents: From 1 to 64.
        steps: The length of the run, over which the default λ decays and the exact steps are placed.

    The other arguments are those of `WGTStrategy`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer],
        agents: int,
        *,
        steps: int | None = None,
        topology: Any = "one_peer_exponential",
        decay: Decay | float | None = None,
        mixing: str = "auto",
        step_sizes: Sequence[float] | None = None,
        wire_bits: int = 32,
        seed: int | None = None,
        adam_correction: bool = True,
    ) -> None:
        require_count("agents", agents)
        if agents > MAX_AGENTS:
            raise UsageError(f"The simulator runs at most {MAX_AGENTS} agents, not {agents}.")
        settings = TrackingOptions(topology, decay, mixing, step_sizes, wire_bits, seed, adam_correction)
        graph = with_exact_steps(Topology.build(topology, agents, mixing), settings, model, steps or math.inf)
        weights, self._averages_gradients = resolve_decay(decay, steps or math.inf), graph.averages_gradients
        self.models = [copy.deepcopy(model) for _ in range(agents)]
        self.optimizers = [optimizer(model.parameters()) for model in self.models]
        check_optimizer(self.optimizers[0])
        in_use: set[str] = set()
        mail: _Mail = defaultdict(deque)
        new_site = partial(
            RankState, settings=settings, topology=graph, decay=weights, steps=steps or math.inf, in_use=in_use
        )
        sites = [
            new_site(model, transport=_Mailboxes(rank, mail), mixing_seed=settings.draw_mixing_seed())
            for rank, model in enumerate(self.models)
        ]
        self._agents = [Agent(site, own, mixes_buffers=True) for site, own in zip(sites, self.optimizers, strict=True)]
        self._watch = DivergenceWatch(float(self._agents[0].largest_value()))

    @property
    def bytes_sent(self) -> int:
        """By all agents together."""
        return sum(agent.bytes_sent for agent in self._agents)

    def step(self, loss: Callable[[int, nn.Module], torch.Tensor]) -> None:
        """Take one step on `loss(agent, model)`. Afterwards each parameter's `.grad` holds the y that it moved by."""
        for number, agent in enumerate(self._agents):
            agent.optimizer.zero_grad()
            loss(number, agent.site.module).backward()
            agent.track()
        if self._averages_gradients:
            self._relay()
            step_keys = {agent.step_key for agent in self._agents}
            for agent in self._agents:
                agent.receive_gradients(step_keys)
        for agent in self._agents:
            with agent.adjusted_optimizer():
                agent.optimizer.step()
            agent.send()
        self._relay()
        for agent in self._agents:
            agent.mix()
        if agent.step % CHECK_EVERY == 0:
            self._watch.observe(agent.largest_value(), agent.step)

    @torch.no_grad()
    def average(self) -> nn.Module:
        """A new model that holds the agents' mean."""
        mean = copy.deepcopy(self.models[0])
        states = [model.state_dict() for model in self.models]
        for name, tensor in mean.state_dict().items():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.copy_(torch.stack([state[name] for state in states]).cpu().double().mean(dim=0))
        return mean

    @torch.no_grad()
    def consensus_distance(self) -> float:
        """The root mean square distance from an agent's parameters to the agents' mean."""
        stacked = torch.stack([torch.cat([p.flatten() for p in model.parameters()]) for model in self.models])
        stacked = stacked.cpu().double()
        return float((stacked - stacked.mean(dim=0)).square().sum(dim=1).mean().sqrt())

    def _relay(self) -> None:
        for agent in self._agents:
            agent.relay()


class _Mailboxes:
    """A `Transport` between the agents of one process. All must send before any waits."""

    receives_early = False

    def __init__(self, rank: int, mail: _Mail) -> None:
        self.rank, self._mail = rank, mail

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        for peer, tensor in sends.items():
            self._mail[tag, self.rank, peer].append(tensor.clone())

        def deliver() -> None:
            for peer, tensor in receives.items():
                tensor.copy_(self._mail[tag, peer, self.rank].popleft())

        return [deliver]
