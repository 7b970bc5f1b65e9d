"""A run of parameters, or of buffers, that travels as one message."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from torch import nn

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Messages
from lightning_wgt.wgt import rule
from lightning_wgt.wgt.messages.average import Average
from lightning_wgt.wgt.messages.channel import Channel
from lightning_wgt.wgt.messages.flat import Flat, Layout
from lightning_wgt.wgt.messages.wire import DifferenceWire, Wire
from lightning_wgt.wgt.rule import Gains
from lightning_wgt.wgt.topology import Links

EVERYONE = -1
"""In place of a peer's rank, for what a site gives to an exact average and for the mean that it gets back."""
Direction = tuple[torch.Tensor, float]
"""What a parameter's shares are taken from: a tensor times a factor."""


class Opener(Protocol):
    """All agents must open their channels and averages in the same order, which gives them the same tags."""

    def open_channel(self, kind: str, spare: list[torch.Tensor] | None, wire: Wire) -> Channel:
        """For gossip of one `kind`, "x" or "y", with the given spare inboxes and format."""

    def open_average(self, like: torch.Tensor) -> Average: ...


class Shares:
    """`tell` is given the step, whether the shares go out or come in, and their values for each peer."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        bits: int,
        opener: Opener,
        spare: list[torch.Tensor] | None,
        tell: Callable[[int, bool, Messages], None],
    ) -> None:
        self.balance = Flat(parameters, torch.promote_types(parameters[0].dtype, torch.float32))
        # To save memory, this holds the outgoing share while that is in flight, and then the step's net inflow.
        self.transfer = Flat(self.balance.views)
        self._outboxes = [self.transfer]
        self._wire, self._opener, self._spare, self._tell = Wire(self.balance.values, bits), opener, spare, tell
        self._channel: Channel | None = None
        self._sent: Messages = {}
        self._averaged_at: int | None = None

    @cached_property
    def _average(self) -> Average:
        return self._opener.open_average(self.transfer.values)

    def track(self, gradients: list[torch.Tensor], gains: list[Gains]) -> None:
        """Add the inflow to each weighted gradient, which makes it y."""
        self.settle()
        for shared in set(gains):
            gradient, balance, transfer = (
                [tensor for tensor, own in zip(tensors, gains, strict=True) if own == shared]
                for tensors in (gradients, self.balance.views, self.transfer.views)
            )
            rule.track(gradient, balance, transfer, shared)

    def send(self, directions: list[Direction], push: dict[int, float]) -> None:
        """Send each peer its fraction of the directions."""
        channel = self._channel = self._channel or self._opener.open_channel("y", self._spare, self._wire)
        fractions = list(dict.fromkeys(push.values()))
        self._outboxes += [Flat(self.balance.views) for _ in range(len(fractions) - len(self._outboxes))]
        messages, rounded = {}, {}
        for fraction, outbox in zip(fractions, self._outboxes, strict=False):
            outbox.fill_scaled([tensor for tensor, _ in directions], [factor * fraction for _, factor in directions])
            messages[fraction], values = self._wire.encode(outbox.values, channel.step)
            # The sender gives up exactly what the receiver reads, so rounding cannot change Σ y.
            rounded[fraction] = outbox.values.copy_(values)
        self._sent = {peer: rounded[fraction] for peer, fraction in push.items()}
        self._tell(channel.step, True, self._sent)
        channel.send({peer: messages[fraction] for peer, fraction in push.items()})

    def send_to_all(self, directions: list[Direction], step: int) -> None:
        """Start an exact step's average of the directions."""
        self.transfer.fill_scaled(*zip(*directions, strict=True))
        self._tell(step, True, {EVERYONE: self.transfer.values})
        self._average.send(self.transfer.values.clone())
        self._averaged_at = step

    def settle(self) -> None:
        """Wait for the shares that are still on their way."""
        if self._averaged_at is not None:
            mean = self._average.receive()
            self._tell(self._averaged_at, False, {EVERYONE: mean})
            torch.sub(mean, self.transfer.values, out=self.transfer.values)
            self._averaged_at = None
        if (channel := self._channel) is None or not channel.in_flight:
            return

        def use(messages: Messages) -> None:
            received = {peer: self._wire.decode(message, channel.step, peer) for peer, message in messages.items()}
            self._tell(channel.step, False, received)
            rule.net_inflow(list(self._sent.values()), list(received.values()), self.transfer.values)

        channel.receive(use)


class Message(NamedTuple):
    """What crossed one link, as its receiver reads it. A listener must copy the tensors to keep them."""

    kind: str
    """"x" or "y", or "gradient" for λ ∇f in a run with exact steps, whose messages hold it or give it away."""
    step: int
    outgoing: bool
    peer: int
    values: dict[str, torch.Tensor]


Listener = Callable[[Message], None]


class ParameterBucket:
    """While it lives, the parameters are views of one flat tensor, so that x is sent and mixed without a copy.

    It starts at `step` on a topology that repeats after `period` steps.
    """

    def __init__(
        self,
        named: dict[str, torch.Tensor],
        bits: int,
        period: int,
        step: int,
        opener: Opener,
        listeners: list[Listener],
    ) -> None:
        self.names, self.parameters = list(named), list(named.values())
        self.x = Flat(self.parameters)
        self._bits, self._opener = bits, opener
        self._wire = Wire(self.x.values, bits) if bits >= 8 else DifferenceWire(self.x.values, bits, period, step)
        # An exact x and an exact share of y are of one size, so the two take turns with the same inboxes.
        self._spare: list[torch.Tensor] | None = [] if bits == 32 and self.x.values.itemsize >= 4 else None
        self.x_channel = opener.open_channel("x", self._spare, self._wire)
        self._listeners, self._tell = listeners, partial(_tell, listeners, self.names, self.x.layout)
        self._sent: torch.Tensor | None = None
        self._adopt_parameters()

    @cached_property
    def shares(self) -> Shares:
        """Made on first use, since it holds two more copies of the parameters."""
        return Shares(self.parameters, self._bits, self._opener, self._spare, partial(self._tell, "y"))

    @cached_property
    def _average(self) -> Average:
        return self._opener.open_average(self.x.values)

    def tell_gradients(self, gradients: list[torch.Tensor], step: int) -> None:
        for listener in self._listeners:
            listener(Message("gradient", step, True, EVERYONE, dict(zip(self.names, gradients, strict=True))))

    def send_gradients(self, gradients: list[torch.Tensor]) -> None:
        """Start their average. The parameters let go of their own gradients, so that no second copy is kept."""
        flat = self.x.layout.joined(gradients)
        for parameter in self.parameters:
            parameter.grad = None
        self._average.send(flat)

    def receive_gradients(self) -> list[torch.Tensor]:
        return self.x.layout.split(self._average.receive())

    def send_to_all(self, step: int, *, measure: bool) -> None:
        """Start an exact step's average of x."""
        self._adopt_parameters()
        self.x_channel.skip()
        self._sent = self.x.values.clone() if measure else None
        self._tell("x", step, True, {EVERYONE: self.x.values})
        self._average.send(self.x.values)

    def receive_from_all(self, step: int, squared_gaps: list[torch.Tensor]) -> None:
        mean, sent, self._sent = self._average.receive(), self._sent, None
        self._tell("x", step, False, {EVERYONE: mean})
        if sent is not None:
            squared_gaps.append(torch.dist(sent, mean).float() ** 2)

    def send_x(self, links: Links) -> None:
        self._adopt_parameters()
        message, self._sent = self._wire.encode(self.x.values, self.x_channel.step)
        self._tell("x", self.x_channel.step, True, dict.fromkeys(links.receivers, self._sent))
        self.x_channel.send(dict.fromkeys(links.receivers, message))

    def mix(self, links: Links, squared_gaps: list[torch.Tensor] | None) -> None:
        """Wait for the neighbours' x and average with it. Add the mean squared distance to them to `squared_gaps`."""
        step, sent, self._sent = self.x_channel.step, self._sent, None
        assert sent is not None

        def use(messages: Messages) -> None:
            received = {peer: self._wire.decode(message, step, peer) for peer, message in messages.items()}
            self._tell("x", step, False, received)
            if squared_gaps is not None:
                squared_gaps.extend(
                    torch.dist(self.x.values, x).float() ** 2 / len(received) for x in received.values()
                )
            if self._wire.exact:
                rule.mix(self.x.values, received, links.pull)
            else:
                rule.mix_rounded(self.x.values, sent, received, links.pull)

        self.x_channel.receive(use)

    def drop_spare_inboxes(self) -> None:
        if self._spare:
            self._spare.clear()

    def release_parameters(self) -> None:
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()

    def _adopt_parameters(self) -> None:
        # User code and cuDNN may point a parameter elsewhere at any time.
        for parameter, view in zip(self.parameters, self.x.views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)


def _tell(
    listeners: list[Listener], names: list[str], layout: Layout, kind: str, step: int, outgoing: bool, flats: Messages
) -> None:
    for listener in listeners:
        for peer, values in flats.items():
            listener(Message(kind, step, outgoing, peer, dict(zip(names, layout.split(values), strict=True))))


class BufferBucket:
    """Floating-point buffers, such as BatchNorm's statistics. They are mixed like x, and always sent exactly."""

    def __init__(self, module: nn.Module, names: list[str], opener: Opener) -> None:
        self._names, self._opener = names, opener
        # A module may replace a buffer with a new tensor, so each is looked up anew.
        self._places = [(module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names]
        self._flat = Flat(self._buffers())
        self.x_channel = opener.open_channel("x", [], Wire(self._flat.values, 32))

    @cached_property
    def _average(self) -> Average:
        return self._opener.open_average(self._flat.values)

    def send_x(self, links: Links) -> None:
        self.x_channel.send(dict.fromkeys(links.receivers, self._filled()))

    def mix(self, links: Links) -> None:
        def use(received: Messages) -> None:
            mixed = self._flat.values.clone()
            rule.mix(mixed, received, links.pull)
            self._take(mixed)

        self.x_channel.receive(use)

    def send_to_all(self) -> None:
        self.x_channel.skip()
        self._average.send(self._filled().clone())

    def receive_from_all(self) -> None:
        self._take(self._average.receive())

    def _filled(self) -> torch.Tensor:
        buffers = self._buffers()
        for name, buffer, view in zip(self._names, buffers, self._flat.views, strict=True):
            if buffer.shape != view.shape:
                raise UsageError(
                    f"WGT cannot mix the buffer {name}, which changed its shape. If its first use sizes it, as in "
                    "quantisation-aware training, run one forward pass before fit."
                )
        return self._flat.filled_from(buffers)

    def _take(self, mixed: torch.Tensor) -> None:
        # An attention mask holds infinities, which mixing would turn into NaN, so those entries are kept.
        mixed = torch.where(self._flat.values.isfinite(), mixed, self._flat.values)
        torch._foreach_copy_([buffer.data for buffer in self._buffers()], self._flat.layout.split(mixed))

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(owner, name) for owner, name in self._places]
