"""A run of parameters, or of buffers, that travels as one message. `send_x` and `send_y` make what a peer receives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from lightning_wgt.errors import UsageError
from lightning_wgt.sites.group import Messages
from lightning_wgt.wgt import rule
from lightning_wgt.wgt.gains import Gains
from lightning_wgt.wgt.messages.channel import Channel
from lightning_wgt.wgt.messages.flat import Flat
from lightning_wgt.wgt.messages.wire import Wire
from lightning_wgt.wgt.topology import Links


class Message(NamedTuple):
    """What crossed one link, as its receiver reads it. A listener must copy the tensors to keep them."""

    kind: str
    """"x" or "y"."""
    step: int
    outgoing: bool
    peer: int
    values: dict[str, torch.Tensor]


Listener = Callable[[Message], None]
OpenChannel = Callable[[str, Wire], Channel]
"""Opens the channel for one kind of message, "x" or "y", in the given format."""


class ParameterBucket:
    """While it lives, the parameters are views of one flat tensor, so that x is sent and mixed without a copy."""

    def __init__(
        self, named: dict[str, torch.Tensor], bits: int, open_channel: OpenChannel, listeners: list[Listener]
    ) -> None:
        self.names, self.parameters = list(named), list(named.values())
        self.x = Flat(self.parameters)
        self.balance = Flat(self.parameters, torch.promote_types(self.x.values.dtype, torch.float32))
        self._x_wire, self._y_wire = Wire(self.x.values, bits), Wire(self.balance.values, bits)
        self.x_channel, self.y_channel = open_channel("x", self._x_wire), open_channel("y", self._y_wire)
        self._listeners = listeners
        # To save memory, this holds the outgoing share while that is in flight, and then the step's net inflow.
        self.transfer = Flat(self.balance.views)
        self._outboxes = [self.transfer]
        self._outgoing_y: Messages = {}
        self._outgoing_x = self.x.values
        self._adopt_parameters()

    def track(self, gradients: list[torch.Tensor], weight: float, gains: list[Gains]) -> None:
        """Turn `gradients` into y."""
        self.settle()
        for shared in set(gains):
            gradient, balance, transfer = (
                [tensor for tensor, own in zip(tensors, gains, strict=True) if own == shared]
                for tensors in (gradients, self.balance.views, self.transfer.views)
            )
            rule.track(gradient, weight, balance, transfer, shared)

    def send_x(self, links: Links) -> None:
        self._adopt_parameters()
        self._outgoing_x = self._x_wire.encode(self.x.values)
        messages = dict.fromkeys(links.receivers, self._outgoing_x)
        if self._listeners:
            self._read("x", messages, outgoing=True)
        self.x_channel.send(messages)

    def send_y(self, directions: list[tuple[torch.Tensor, float]], links: Links) -> None:
        """Send the neighbours their shares of each parameter's direction, which is a tensor times a factor."""
        fractions = list(dict.fromkeys(links.push.values()))
        self._outboxes += [Flat(self.balance.views) for _ in range(len(fractions) - len(self._outboxes))]
        encoded = {}
        for fraction, outbox in zip(fractions, self._outboxes, strict=False):
            outbox.fill_scaled([tensor for tensor, _ in directions], [factor * fraction for _, factor in directions])
            encoded[fraction] = self._y_wire.encode(outbox.values)
        self._outgoing_y = {peer: encoded[fraction] for peer, fraction in links.push.items()}
        if self._listeners:
            self._read("y", self._outgoing_y, outgoing=True)
        self.y_channel.send(self._outgoing_y)

    def mix(self, links: Links, squared_gaps: list[torch.Tensor] | None) -> None:
        """Wait for the neighbours' x and average with it. Add the mean squared distance to them to `squared_gaps`."""

        def use(messages: Messages) -> None:
            received = self._read("x", messages, outgoing=False)
            if squared_gaps is not None:
                squared_gaps.extend(
                    torch.dist(self.x.values, x).double() ** 2 / len(received) for x in received.values()
                )
            if self._x_wire.exact:
                rule.mix(self.x.values, received, links.pull)
            else:
                rule.mix_rounded(self.x.values, self._x_wire.decode(self._outgoing_x), received, links.pull)

        self.x_channel.receive(use)

    def settle(self) -> None:
        """Wait for the shares of y that are still on their way."""

        def use(messages: Messages) -> None:
            sent = [self._y_wire.decode(message) for message in self._outgoing_y.values()]
            rule.net_inflow(sent, list(self._read("y", messages, outgoing=False).values()), self.transfer.values)

        if self.y_channel.in_flight:
            self.y_channel.receive(use)

    def release_parameters(self) -> None:
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()

    def _adopt_parameters(self) -> None:
        # User code and cuDNN may point a parameter elsewhere at any time.
        for parameter, view in zip(self.parameters, self.x.views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _read(self, kind: str, messages: Messages, *, outgoing: bool) -> Messages:
        wire = self._x_wire if kind == "x" else self._y_wire
        step = (self.x_channel if kind == "x" else self.y_channel).step
        decoded = {peer: wire.decode(message) for peer, message in messages.items()}
        for listener in self._listeners:
            for peer, values in decoded.items():
                listener(Message(kind, step, outgoing, peer, dict(zip(self.names, self.x.split(values), strict=True))))
        return decoded


class BufferBucket:
    """Floating-point buffers, such as BatchNorm's statistics. They are mixed like x, and always sent exactly."""

    def __init__(self, module: nn.Module, names: list[str], open_channel: OpenChannel) -> None:
        self._names = names
        # A module may replace a buffer with a new tensor, so each is looked up anew.
        self._places = [(module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names]
        self._flat = Flat(self._buffers())
        self.x_channel = open_channel("x", Wire(self._flat.values, 32))

    def send_x(self, links: Links) -> None:
        buffers = self._buffers()
        for name, buffer, view in zip(self._names, buffers, self._flat.views, strict=True):
            if buffer.shape != view.shape:
                raise UsageError(
                    f"WGT cannot mix the buffer {name}, which changed its shape. If its first use sizes it, as in "
                    "quantisation-aware training, run one forward pass before fit."
                )
        self.x_channel.send(dict.fromkeys(links.receivers, self._flat.filled_from(buffers)))

    def mix(self, links: Links) -> None:
        def use(received: Messages) -> None:
            mixed = self._flat.values.clone()
            rule.mix(mixed, received, links.pull)
            # An attention mask holds infinities, which mixing would turn into NaN, so those entries are kept.
            mixed = torch.where(self._flat.values.isfinite(), mixed, self._flat.values)
            torch._foreach_copy_([buffer.data for buffer in self._buffers()], self._flat.split(mixed))

        self.x_channel.receive(use)

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(owner, name) for owner, name in self._places]
