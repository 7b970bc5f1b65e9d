"""Tracking for one rank during one fit: an agent for each optimiser, attached through the optimiser's own hooks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Transport
from lightning_wgt.wgt.agent import Agent, RankState
from lightning_wgt.wgt.divergence import CHECK_EVERY, DivergenceWatch, require_finite_gradients
from lightning_wgt.wgt.messages.sync import StepSync


class TrackingRun:
    """`position` gives this rank's epoch and batch, which neighbours compare over `sync_transport`, if it has any.

    `on_gradients` is called when a step's gradients are final, after the module's hooks and clipping.
    """

    def __init__(
        self,
        site: RankState,
        sync_transport: Transport | None,
        first_step: int,
        position: Callable[[], tuple[int, int]],
        on_gradients: Callable[[], None],
        *,
        sends_buffers: bool,
    ) -> None:
        self.site, self._sends_buffers = site, sends_buffers
        self.agents: list[Agent] = []
        self.has_infinite_loss = self.measuring = self.in_batch = self.stop_requested = self._stepping = False
        self._first_step, self._position, self._on_gradients = first_step, position, on_gradients
        names = [name for name, _ in site.module.named_parameters()]
        self._sync: StepSync | None = None
        if sync_transport is not None:
            self._sync = StepSync(sync_transport, site.topology.of_any_message, names, site.in_use, first_step)
        self._watches: list[DivergenceWatch] = []
        self._hooks = ExitStack()
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._refuse_a_hidden_optimizer))
        self._adjustments = ExitStack()
        self._depth = 0
        self._distance: torch.Tensor | None = None

    @property
    def should_stop(self) -> bool:
        return self._sync.should_stop if self._sync else self.stop_requested

    def attach(self, optimizer: Optimizer, saved: dict[str, Any] | None = None) -> Agent:
        """The agent of `optimizer`, made on first sight."""
        for agent in self.agents:
            if agent.optimizer is optimizer:
                return agent
        step = saved["step"] if saved else self._first_step
        agent = Agent(self.site, optimizer, mixes_buffers=self._sends_buffers and not self.agents, step=step)
        if saved:
            agent.load_state(saved)
        self.agents.append(agent)
        self._watches.append(DivergenceWatch(float(agent.largest_value())))
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        return agent

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Step even if the optimiser is not called, as when a loss scaler skips an overflow on one rank."""
        agent = self.attach(optimizer)
        step = agent.step
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False
        if agent.step == step:
            optimizer.zero_grad()
            optimizer.step()

    def metrics(self) -> dict[str, float]:
        if not self.agents:
            return {}
        sent = sum(agent.bytes_sent for agent in self.agents) + (self._sync.bytes_sent if self._sync else 0)
        metrics = {"wgt/lambda": self.agents[0].last_decay, "wgt/bytes_sent": float(sent)}
        if self._distance is not None:
            metrics["wgt/consensus_distance"] = float(self._distance)
        return metrics

    def check_divergence(self) -> None:
        for agent, watch in zip(self.agents, self._watches, strict=True):
            watch.judge(float(agent.largest_value()), agent.step)

    def settle(self) -> None:
        for agent in self.agents:
            agent.settle()

    def state(self) -> dict[str, Any]:
        agents = [agent.state() for agent in self.agents]
        return {
            "agents": agents,
            "in_use": sorted(self.site.in_use),
            "mixing_seed": self.site.mixing_seed,
            "averages_gradients": self.site.topology.averages_gradients,
        }

    def close(self) -> None:
        """End the exchange. Every rank must call this at the same step."""
        waits = [wait for part in (*self.agents, self._sync) if part is not None for wait in part.close()]
        for wait in waits:
            wait()

    def detach(self) -> None:
        """Give the module and the optimisers back as they were."""
        self._adjustments.close()
        self._hooks.close()
        for agent in self.agents:
            agent.release_parameters()

    def _refuse_a_hidden_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """WGT exchanges in the hooks of known optimisers, so the steps of any other would never reach the peers."""
        if not self.in_batch or self._depth or self._stepping or any(a.optimizer is optimizer for a in self.agents):
            return
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in stepped for parameter in self.site.module.parameters()):
            raise UsageError(
                f"WGT cannot follow a step of a {type(optimizer).__name__} that configure_optimizers did not return, "
                "such as the one inside SAM. Return that optimiser, and call its step()."
            )

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass that calls `super().step()` runs the hooks twice.
            return None
        # Lightning puts backward and clipping in the closure, and y needs their result before the update.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):
            with torch.enable_grad():
                args, kwargs = args[:1], {**kwargs, "closure": _already_run(closure(), optimizer)}
        if self.has_infinite_loss:
            require_finite_gradients(self.site.module, self.site.name)
            self.has_infinite_loss = False
        self._on_gradients()
        agent = self.attach(optimizer)
        if self.site.topology.averages_gradients:
            step_keys = self._in_step(agent, agent.track)
            agent.receive_gradients(step_keys)
        else:
            agent.track()
        self._adjustments.enter_context(agent.adjusted_optimizer())
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._adjustments.close()
            self._exchange(self.attach(optimizer))

    def _exchange(self, agent: Agent) -> None:
        index = self.agents.index(agent)
        send = partial(agent.send, measure=self.measuring and index == 0)
        if self.site.topology.averages_gradients:
            send()
            agent.relay()
        else:
            self._in_step(agent, send)
        distance = agent.mix()
        self._distance = self._distance if distance is None else distance
        if agent.step % CHECK_EVERY == 0:
            self._watches[index].observe(agent.largest_value(), agent.step)

    def _in_step(self, agent: Agent, send: Callable[[], None]) -> set[int]:
        """Call `send`, and check that the neighbours are at this step before waiting for theirs. Return the keys."""
        send()
        if not self._sync:
            return set()
        if self.stop_requested:
            self._sync.request_stop()
        self._sync.send((*self._position(), self.agents.index(agent), agent.size), agent.step_key)
        step_keys = self._sync.receive()
        agent.relay()
        return step_keys


def _already_run(loss: Any, optimizer: Optimizer) -> Callable[[], Any]:
    """A closure that returns the loss without computing it again, and refuses an optimiser that needs new gradients."""

    def has_gradients() -> bool:
        return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])

    calls, had_gradients = itertools.count(), has_gradients()

    def closure() -> Any:
        if next(calls) or (had_gradients and not has_gradients()):
            raise UsageError(
                f"WGT cannot use {type(optimizer).__name__}, which takes a second gradient inside its step. "
                "Use SGD or Adam."
            )
        return loss

    return closure
