"""One agent's tracking for one optimiser. The strategy and the simulator both drive this class."""

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Transport, Wait
from lightning_wgt.wgt import optimizers
from lightning_wgt.wgt.decay import Decay
from lightning_wgt.wgt.messages.average import Average
from lightning_wgt.wgt.messages.bucket import BufferBucket, Direction, Listener, ParameterBucket
from lightning_wgt.wgt.messages.channel import Blank, Channel
from lightning_wgt.wgt.messages.flat import in_buckets
from lightning_wgt.wgt.messages.wire import Wire
from lightning_wgt.wgt.options import TrackingOptions
from lightning_wgt.wgt.rule import Gains, gains_for
from lightning_wgt.wgt.schedule import trained_bytes
from lightning_wgt.wgt.topology import Everyone, Links, Topology

_STATE = ("balance", "transfer")
_BYTES_RECEIVED_AHEAD = 2**24
_WARM_UP = 5
"""In units of the mean age of the gradients in the momentum."""
_PUT_OFF = 0.4
_REALIGN_EVERY = 100
"""Agents that step on the same gradients can still part, through hooks or through processors that round differently."""


@dataclass
class RankState:
    """What the agents of one rank share."""

    module: nn.Module
    settings: TrackingOptions
    topology: Topology
    transport: Transport
    decay: Decay
    mixing_seed: int | None
    weight: float = 1.0
    """This site's part in the objective. The weights of all sites average to 1."""
    steps: float = math.inf
    """The planned length of the run."""
    name: str = "this rank"
    in_use: set[str] = field(default_factory=set)
    """Parameters that have had a gradient, here or at a peer. Optimisers must not touch the others."""
    listeners: list[Listener] = field(default_factory=list)
    tags: Iterator[int] = field(default_factory=lambda: itertools.count(1))


class Agent:
    """A step is `track`, the optimiser's step under `adjusted_optimizer`, `send`, `relay` and `mix`.

    Where the topology `averages_gradients`, `relay` and `receive_gradients` also come before the optimiser's step.
    Only `relay`, `receive_gradients` and `mix` wait for what other agents send in the same step.
    """

    def __init__(
        self, site: RankState, optimizer: torch.optim.Optimizer, *, mixes_buffers: bool, step: int = 0
    ) -> None:
        self.site, self.optimizer, self.step = site, optimizer, step
        self._has_shares = site.topology.agents > 1 and not site.topology.averages_gradients
        self._sends_x, self._measures = True, False
        self.buckets: list[ParameterBucket] = []
        self.last_decay = site.decay(step)
        self.links: Links = site.topology.links(site.transport.rank, step, site.mixing_seed)
        # Adam divides by the noise of one agent's batch, which is √n times that of all n batches together.
        corrects = site.settings.adam_correction and self._has_shares and optimizers.normalises(optimizer)
        self._correction = math.sqrt(site.topology.agents) if corrects else 1.0
        self._unshared: dict[ParameterBucket, list[torch.Tensor]] = {}
        self._groups: dict[torch.Tensor, dict[str, Any]] = {}
        self._step_size = site.settings.step_size(site.transport.rank, site.topology.agents)
        self._channels: list[Channel] = []
        self._averages: list[Average] = []
        self._tracked: set[int] = set()
        # Receiving up to two steps ahead hides a small message's latency. For a large one it would only cost memory.
        self._lead = min(2, _BYTES_RECEIVED_AHEAD // max(trained_bytes(site.module) * site.settings.wire_bits // 32, 1))
        self._track_new_parameters()
        buffers = shared_buffers(site.module) if mixes_buffers and site.topology.agents > 1 else {}
        self._buffers = [BufferBucket(site.module, list(named), self) for named in in_buckets(buffers)]

    @property
    def bytes_sent(self) -> int:
        return sum(channel.bytes_sent for channel in self._channels)

    @property
    def size(self) -> int:
        return sum(bucket.x.values.numel() for bucket in self.buckets)

    @property
    def momentum(self) -> float:
        return optimizers.momentum(self.optimizer, self.optimizer.param_groups[0])

    @property
    def step_key(self) -> int:
        return 0 if self._has_shares else optimizers.step_key(self.optimizer, self._step_size)

    def gains(self, momentum: float) -> Gains:
        if self.site.mixing_seed is not None:  # Other gains are chosen from the matrix B, which is secret here.
            return Gains.plain(momentum)
        return gains_for(self.site.topology, momentum, normalised=optimizers.normalises(self.optimizer))

    @torch.no_grad()
    def track(self) -> None:
        """Replace each parameter's gradient with y, or start the average that gives y."""
        site = self.site
        self._track_new_parameters()
        self.links = site.topology.links(site.transport.rank, self.step, site.mixing_seed)
        self.last_decay = site.decay(self.step)
        weight = self.last_decay * site.weight
        groups = self._groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        for bucket in self.buckets:
            gradients, momenta = [], []
            for name, parameter in zip(bucket.names, bucket.parameters, strict=True):
                gradients.append(self._gradient(name, parameter))
                live = self._is_live(name, parameter)
                parameter.grad = gradients[-1] if live else None
                momenta.append(optimizers.momentum(self.optimizer, groups[parameter]) if live else 0.0)
                if live and (decay := optimizers.coupled_decay(self.optimizer, groups[parameter])):
                    # Left to the optimiser, the decay would outweigh the gradient as λ falls.
                    gradients[-1].add_(parameter, alpha=decay / site.weight)
            if weight != 1:
                torch._foreach_mul_(gradients, weight)
            if site.topology.gossip_steps is not None:
                bucket.tell_gradients(gradients, self.step)
            if site.topology.averages_gradients:
                bucket.send_gradients(gradients)
            elif self._has_shares:
                gains = {momentum: self.gains(momentum) for momentum in set(momenta)}
                bucket.shares.track(gradients, [gains[momentum] for momentum in momenta])
                bucket.x_channel.expect()
                self._unshared[bucket] = gradients
        for buffers in self._buffers if site.topology.averages_gradients else ():
            buffers.send_to_all()

    @torch.no_grad()
    def receive_gradients(self, step_keys: set[int]) -> None:
        """Take the mean gradient as y. Where the agents' `step_keys` differ, x is averaged after the step too."""
        self._sends_x = len(step_keys) > 1 or self.step % _REALIGN_EVERY == 0
        for bucket in self.buckets:
            for name, parameter, y in zip(bucket.names, bucket.parameters, bucket.receive_gradients(), strict=True):
                parameter.grad = y if self._is_live(name, parameter) else None
        for buffers in self._buffers:
            buffers.receive_from_all()

    def adjusted_optimizer(self) -> AbstractContextManager[None]:
        return optimizers.adjusted(self.optimizer, self._step_size * self._pace(), self._correction)

    def _pace(self) -> float:
        """A factor on SGD's step, which keeps an agent from moving far towards its own data."""
        topology, beta = self.site.topology, self.momentum
        # It belongs to the default schedule. A user who gives a decay gets exactly the rates that they set.
        is_default = topology.staggered and self.site.settings.decay is None
        if not is_default or optimizers.normalises(self.optimizer) or beta >= 1:
            return 1.0
        if (gossip := topology.gossip_steps) is not None:
            # Without momentum the agents part by a whole step, so some of a gossip step is put off to the exact one.
            return 1.0 if beta else 1 + _PUT_OFF * ((self.step - 1 in gossip) - (self.step in gossip))
        # The rate warms up while the trackers learn how the sites' gradients differ.
        length = min(_WARM_UP * beta / (1 - beta), self.site.steps / 10)
        return min(1.0, (self.step + 1) / max(round(length), 1))

    @torch.no_grad()
    def send(self, *, measure: bool = False) -> None:
        """With `measure`, `mix` returns the distance from x to what it was mixed with."""
        self._measures = measure
        if self.site.topology.is_exact(self.step):
            for bucket in self.buckets if self._sends_x else ():
                bucket.send_to_all(self.step, measure=measure)
            for buffers in self._buffers if self._has_shares else ():
                buffers.send_to_all()
            return
        # x goes first: the next forward pass waits for it, while y has until that pass is over.
        for bucket in self.buckets:
            bucket.send_x(self.links)
        for buffers in self._buffers:
            buffers.send_x(self.links)
        if self._lead:
            for bucket in self.buckets:
                self._send_shares(bucket)

    @torch.no_grad()
    def relay(self) -> None:
        """Start the second hop of an exact step. The shares follow a hop behind, as only x holds up the next batch."""
        self._relay_averages()
        for bucket in list(self._unshared) if self.site.topology.is_exact(self.step) else ():
            bucket.shares.send_to_all(self._directions(bucket), self.step)

    @torch.no_grad()
    def mix(self) -> torch.Tensor | None:
        """Finish the step."""
        squared_gaps: list[torch.Tensor] = [] if self._sends_x else [torch.zeros(())]
        if self.site.topology.is_exact(self.step):
            for bucket in self.buckets if self._sends_x else ():
                bucket.receive_from_all(self.step, squared_gaps)
            for buffers in self._buffers if self._has_shares else ():
                buffers.receive_from_all()
            self._relay_averages()
        else:
            for bucket in self.buckets:
                bucket.mix(self.links, squared_gaps if self._measures else None)
                self._send_shares(bucket)  # A large model's shares come into the inbox that x has just left.
            for buffers in self._buffers:
                buffers.mix(self.links)
        self.step += 1
        return torch.stack(squared_gaps).sum().sqrt() if self._measures and squared_gaps else None

    def largest_value(self) -> torch.Tensor:
        bounds = [bound.float() for bucket in self.buckets for bound in bucket.x.values.aminmax()]
        return torch.stack(bounds).abs().max() if bounds else torch.zeros(())

    def settle(self) -> None:
        """Wait for the shares that are on their way, and free the inboxes that are not in use."""
        for bucket in self.buckets:
            if self._has_shares:
                bucket.shares.settle()
            bucket.drop_spare_inboxes()

    def state(self) -> dict[str, Any]:
        """The tensors are views, which change with the next step."""
        self.settle()
        return {"step": self.step, **{part: dict(self._views(part)) for part in _STATE}}

    def load_state(self, state: dict[str, Any]) -> None:
        self._track_new_parameters(also=set(state["balance"]))
        for part in _STATE if self._has_shares else ():
            for name, view in self._views(part):
                if name in state[part]:
                    view.copy_(state[part][name])

    def _views(self, part: str) -> Iterator[tuple[str, torch.Tensor]]:
        for bucket in self.buckets:
            if self._has_shares:
                yield from zip(bucket.names, getattr(bucket.shares, part).views, strict=True)
            else:  # An expanded zero takes no room in memory or in a file.
                zeros = [torch.zeros(()).expand(view.shape) for view in bucket.x.views]
                yield from zip(bucket.names, zeros, strict=True)

    def close(self) -> list[Wait]:
        self.settle()
        return [wait for channel in self._channels for wait in channel.close()]

    def release_parameters(self) -> None:
        while self.buckets:  # Each flat tensor is freed before the next is copied.
            self.buckets.pop().release_parameters()

    def open_channel(self, kind: str, spare: list[torch.Tensor] | None, wire: Wire) -> Channel:
        topology = self.site.topology if kind == "x" else self.site.topology.of_shares
        return self._open(topology, lambda step, _: wire.blank(step), spare)

    def open_average(self, like: torch.Tensor) -> Average:
        rank, agents = self.site.transport.rank, self.site.topology.agents
        self._averages.append(Average(like, rank, agents, partial(self._open, Everyone(agents))))
        return self._averages[-1]

    def _open(self, topology: Topology | Everyone, blank: Blank, spare: list[torch.Tensor] | None) -> Channel:
        site = self.site
        self._channels.append(Channel(site.transport, topology, next(site.tags), blank, self.step, self._lead, spare))
        return self._channels[-1]

    def _relay_averages(self) -> None:
        for average in self._averages:
            average.relay()

    def _send_shares(self, bucket: ParameterBucket) -> None:
        """Send this step's shares, if they are needed and have not gone yet."""
        if bucket not in self._unshared:
            return
        if self.site.topology.gossip_steps is None:
            bucket.shares.send(self._directions(bucket), self.links.push)
        else:  # The next step is exact, and averages away all that a share would change.
            del self._unshared[bucket]
            bucket.shares.transfer.values.zero_()

    def _directions(self, bucket: ParameterBucket) -> list[Direction]:
        return [
            (p.grad is not None and optimizers.momentum_buffer(self.optimizer, self._groups[p], p)) or (y, 1.0)
            for p, y in zip(bucket.parameters, self._unshared.pop(bucket), strict=True)
        ]

    def _is_live(self, name: str, parameter: torch.Tensor) -> bool:
        return parameter.requires_grad and name in self.site.in_use

    def _gradient(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.grad is None:
            return torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            raise UsageError(f"WGT needs dense gradients, but {name} has a sparse one. Build it with sparse=False.")
        self.site.in_use.add(name)
        return parameter.grad

    def _track_new_parameters(self, also: set[str] | None = None) -> None:
        """Frozen parameters are never sent. One that is unfrozen, or joins the optimiser, is tracked from then on."""
        owned = [p for group in self.optimizer.param_groups for p in group["params"] if id(p) not in self._tracked]
        if not also and not any(parameter.requires_grad for parameter in owned):
            return
        names = {id(parameter): name for name, parameter in self.site.module.named_parameters()}
        if any(id(parameter) not in names for parameter in owned):
            raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")
        new = {names[id(p)]: p for p in owned if p.requires_grad or names[id(p)] in (also or ())}
        if any(parameter.is_complex() for parameter in new.values()):
            raise UsageError("WGT cannot track complex parameters. Store them with torch.view_as_real.")
        self._tracked.update(map(id, new.values()))
        bits, period = self.site.settings.wire_bits, len(self.site.topology.graphs)
        self.buckets += [
            ParameterBucket(named, bits, period, self.step, self, self.site.listeners) for named in in_buckets(new)
        ]


def shared_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The floating-point buffers that belong to the model, which are those in its state dict."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved and buffer.is_floating_point()}
