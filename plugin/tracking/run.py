"""Tracking for one rank during one fit: an agent for each optimiser, attached through the optimiser's own hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_wgt.tracking.agent import Agent, Site
from lightning_wgt.tracking.control import Control
from lightning_wgt.tracking.divergence import CHECK_EVERY, DivergenceWatch
from lightning_wgt.tracking.transport import Transport


class Run:
    """`position` says which epoch and batch this rank is at, and `waiting` wraps every wait for a peer."""

    def __init__(
        self,
        site: Site,
        control_transport: Transport | None,
        first_step: int,
        position: Callable[[], tuple[int, int]],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.site = site
        self.agents: list[Agent] = []
        self.measuring = False
        self.stop_requested = False
        self._first_step, self._position, self._waiting = first_step, position, waiting
        names = [name for name, _ in site.module.named_parameters()]
        self._control: Control | None = None
        if control_transport is not None:
            self._control = Control(control_transport, site.topology, names, site.in_use, first_step)
        self._watches: list[DivergenceWatch] = []
        self._hooks = ExitStack()
        self._adjustments = ExitStack()
        self._depth = 0
        self._distance: torch.Tensor | None = None

    @property
    def should_stop(self) -> bool:
        return self._control.should_stop if self._control else self.stop_requested

    def attach(self, optimizer: Optimizer, saved: dict[str, Any] | None = None) -> Agent:
        """The agent of `optimizer`, made on first sight."""
        for agent in self.agents:
            if agent.optimizer is optimizer:
                return agent
        step = saved["step"] if saved else self._first_step
        agent = Agent(self.site, optimizer, mixes_buffers=not self.agents, step=step)
        if saved:
            agent.load_state(saved)
        self.agents.append(agent)
        self._watches.append(DivergenceWatch(float(agent.largest_value())))
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        return agent

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Exchange even if the optimiser is never called, as when a loss scaler skips an overflow on one rank."""
        agent = self.attach(optimizer)
        step = agent.step
        yield
        if agent.step == step:
            optimizer.zero_grad()
            with self._waiting():
                agent.track()
            self._exchange(agent)

    def metrics(self) -> dict[str, float]:
        if not self.agents:
            return {}
        sent = sum(agent.bytes_sent for agent in self.agents) + (self._control.bytes_sent if self._control else 0)
        metrics = {"wgt/lambda": self.site.decay(max(self.agents[0].step - 1, 0)), "wgt/bytes_sent": float(sent)}
        if self._distance is not None:
            metrics["wgt/consensus_distance"] = float(self._distance)
        return metrics

    def check_divergence(self) -> None:
        for agent, watch in zip(self.agents, self._watches, strict=True):
            watch.judge(float(agent.largest_value()), agent.step)

    def state(self) -> dict[str, Any]:
        with self._waiting():
            agents = [agent.state() for agent in self.agents]
        return {"agents": agents, "in_use": sorted(self.site.in_use), "mixing_seed": self.site.mixing_seed}

    def close(self) -> None:
        """End the exchange. Every rank must call this at the same step."""
        with self._waiting():
            waits = [wait for part in (*self.agents, self._control) if part is not None for wait in part.close()]
            for wait in waits:
                wait()

    def detach(self) -> None:
        """Give the module and the optimisers back as they were."""
        self._adjustments.close()
        self._hooks.close()
        for agent in self.agents:
            agent.release_parameters()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass that calls `super().step()` runs the hooks twice.
            return None
        # Lightning puts backward and clipping in the closure, and y needs their result before the update.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        agent = self.attach(optimizer)
        with self._waiting():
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
        with self._waiting():
            if self._control:
                if self.stop_requested:
                    self._control.request_stop()
                self._control.send((*self._position(), index, agent.size))
            agent.send()
            if self._control:
                self._control.receive()
            distance = agent.mix(measure=self.measuring and index == 0)
        self._distance = self._distance if distance is None else distance
        if agent.step % CHECK_EVERY == 0:
            self._watches[index].observe(agent.largest_value(), agent.step)
