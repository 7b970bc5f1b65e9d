"""Trying a module on made-up records, to refuse it if clipping rows would not bound one record's influence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_wgt._randomness import random_state, seeded
from lightning_wgt.dpsgd.buffers import same
from lightning_wgt.dpsgd.per_sample import Recording
from lightning_wgt.dpsgd.records import IsLabel, made_up_like, readings_of
from lightning_wgt.errors import UsageError

_SMALL, _LARGE = 3, 12
_TRIALS_IF_RANDOM = 32
_MOST_LABELS = 132
_DROPOUT = ("Dropout", "DropPath", "StochasticDepth", "DropBlock")


@dataclass(frozen=True)
class Findings:
    loss_is_mean: bool
    penalised: list[str]
    """Parameters with a term in the loss that no record's row carries."""
    changing: list[str]
    """Buffers that the step changes in the same way whatever the data."""
    filler: Any
    """A made-up record that the step accepts."""


@dataclass
class _Outcome:
    first_row: torch.Tensor
    """The part of the gradient that is booked to the watched record."""
    state: list[torch.Tensor]
    unexplained: dict[str, torch.Tensor]
    drew_random_numbers: bool
    widths: list[int]


class Probe:
    """The probe changes `module`. `loss` takes it from a list of records and a batch index to the loss."""

    def __init__(
        self, module: nn.Module, trained: Sequence[str], template: Any, loss: Callable[[list[Any], int], torch.Tensor]
    ) -> None:
        self._module, self._template, self._loss = module, template, loss
        self._parameters = {name: parameter for name, parameter in module.named_parameters() if name in trained}
        for layer in module.modules():
            if any(kind in type(layer).__name__ for kind in _DROPOUT):
                layer.training = False
        with seeded(0), torch.no_grad():
            for parameter in self._parameters.values():
                if not parameter.any():  # A layer that starts at zero would hide whatever lies behind it.
                    parameter.normal_(std=0.02)
        self._swaps_labels, self._first_label = False, 0
        self._is_label: IsLabel = lambda shape: False
        self._start = [tensor.clone() for tensor in self._state()]

    def run(self, *, with_one_record: bool, again: bool) -> Findings:
        """Labels may be stored as real numbers, or start at 1. Every reading that the step runs on must pass."""
        findings: list[Findings] = []
        failures = []
        for first_label in (0, 1):
            for is_label in readings_of(self._template):
                self._first_label, self._is_label, self._swaps_labels = first_label, is_label, False
                try:
                    # A trained model may meet a margin for one label, but not for both.
                    self._swaps_labels = not self._try(self._records(0, [0, 1, 0]), 0).first_row.any()
                except UsageError as error:
                    if not findings and error.__cause__ is None:  # The step ran, and what it gave is refused.
                        raise
                    failures.append(error)
                else:
                    findings.append(self._check(with_one_record=with_one_record, again=again))
            if findings:
                return findings[0]
        raise failures[0]

    def _check(self, *, with_one_record: bool, again: bool) -> Findings:
        first = self._try(self._records(0, [0, 1, 0]), 0, explain=True)
        if _differ(first.first_row, self._try(self._records(0, [0, 1, 0]), 0).first_row):
            raise UsageError(
                "DPSGD cannot check this training_step, because it gives two results for one batch and seed. Keep no "
                "records between steps, and draw random numbers from the global generators of torch, NumPy or random."
            )
        if not first.first_row.any():
            raise UsageError("DPSGD found no gradient on a made-up batch, so it cannot check this training_step.")
        other = self._try(self._records(1, [1, 0, 1]), 0, explain=True)
        # Once this has passed, a later failure would only show that noise has made the model ignore its input.
        if not again and not _differ(first.first_row, self._try(self._records(1, [0, 1, 0]), 0).first_row):
            raise UsageError(
                "DPSGD cannot check this training_step, because it cannot make up records of this type. Make each "
                "record a tuple, dict or dataclass of tensors, arrays, numbers and text."
            )
        changing = self._check_state(first, other)
        self._check_independence(first)
        self._check_padding(first)
        (filler,) = self._records(0, [0])
        if with_one_record:
            self._try([filler], 0)
        return Findings(self._loss_is_mean(first.drew_random_numbers), self._penalised(first, other), changing, filler)

    def _check_state(self, first: _Outcome, other: _Outcome) -> list[str]:
        names = [name for name, _ in (*self._module.named_parameters(), *self._module.named_buffers())]
        for name, one, two in zip(names, first.state, other.state, strict=True):
            if not same(one, two):
                raise UsageError(
                    f"DPSGD cannot train this module: {name} learns from the data in the forward pass, without noise. "
                    "Hold it fixed while training."
                )
        return [name for name, now, start in zip(names, first.state, self._start, strict=True) if not same(now, start)]

    def _check_independence(self, first: _Outcome) -> None:
        # A wrong guess at the number of classes is an exception on a CPU, but ends the process on a GPU.
        widths = first.widths or [2]
        classes = max(2, widths[-1] if first.first_row.device.type == "cpu" else min(widths))
        labels = np.random.default_rng(0).permutation(classes)[:_MOST_LABELS].tolist()
        mixes = [[1, 1], [0, 0]] + [labels[start : start + _LARGE - 1] for start in range(0, len(labels), _LARGE - 1)]
        mixes += [[1, 0, 1]] * (_TRIALS_IF_RANDOM if first.drew_random_numbers else 0)
        # A weight from the batch's balance may touch only one of the labels.
        for trial, (label, mix) in enumerate([*((0, mix) for mix in mixes), (1, [1, 1]), (1, [0, 1, 1])]):
            watched, *others = self._records(2 * trial, [label] + [0] * len(mix))
            replaced = self._records(2 * trial + 1, mix)
            at = trial % 2 * len(mix)
            before = self._try([*others[:at], watched, *others[at:]], trial, at)
            try:
                after = self._try([*replaced[:at], watched, *replaced[at:]], trial, at)
            except UsageError:
                if max(mix) < 2:
                    raise
                continue
            if _differ(before.first_row, after.first_row):
                raise UsageError(
                    "DPSGD cannot train this module: one record's gradient changes with the other records of its "
                    "batch, so ε would be false. Remove mixup, CutMix, batch statistics, contrastive terms, and "
                    "class weights with reduction='mean' (use reduction='none', then .mean())."
                )

    def _check_padding(self, first: _Outcome) -> None:
        for axes in (1, 2):
            larger = self._record(np.random.default_rng(1), 0, grow_from=axes)
            try:
                beside_it = self._try([*self._records(0, [0, 1]), larger], 0)
            except UsageError:  # Records of different sizes cannot share a batch at all.
                continue
            if not first.drew_random_numbers and _differ(first.first_row, beside_it.first_row):
                raise UsageError(
                    "DPSGD cannot train this module: one record's gradient changes with the size of the others, so ε "
                    "would be false. Pad or resize every record to one fixed size, not to the largest in its batch."
                )

    def _loss_is_mean(self, random: bool) -> bool:
        sizes: list[float] = []
        for size in (_SMALL, _LARGE):
            records = self._records(0, [0, 1] * _LARGE)[:size]
            sizes.append(
                fmean([float(self._try(records, seed).first_row.norm()) for seed in range(8 if random else 1)])
            )
        for is_mean, expected in ((True, _LARGE / _SMALL), (False, 1.0)):
            if abs(math.log(max(sizes[0], 1e-30) / max(sizes[1], 1e-30) / expected)) < (0.5 if random else 0.03):
                return is_mean
        raise UsageError(
            "DPSGD cannot train this module: one record's gradient changes with the size of its batch, so ε would be "
            "false. Make the loss the mean or the sum of one term for each record, without batch statistics."
        )

    def _penalised(self, first: _Outcome, other: _Outcome) -> list[str]:
        for name in {**first.unexplained, **other.unexplained}:
            rests = [outcome.unexplained.get(name) for outcome in (first, other)]
            if rests[0] is not None and rests[1] is not None and (rests[0] - rests[1]).norm() > 0.2 * rests[0].norm():
                raise UsageError(
                    f"DPSGD cannot split the gradient of {name} by record, because it is used outside the forward of "
                    "the layer that owns it. Move it into a layer of its own, or freeze it."
                )
        return list({**first.unexplained, **other.unexplained})

    def _records(self, seed: int, labels: Sequence[int]) -> list[Any]:
        generator = np.random.default_rng(seed)
        labels = [1 - label if self._swaps_labels and label < 2 else label for label in labels]
        return [self._record(generator, label) for label in labels]

    def _record(self, generator: np.random.Generator, label: int, grow_from: int = 0) -> Any:
        label += self._first_label
        return made_up_like(self._template, generator, label, grow_from, is_label=self._is_label)

    def _state(self) -> list[torch.Tensor]:
        return [tensor.data for tensor in (*self._module.parameters(), *self._module.buffers())]

    def _try(self, records: list[Any], seed: int, watched: int = 0, *, explain: bool = False) -> _Outcome:
        for tensor, start in zip(self._state(), self._start, strict=True):
            if tensor.shape == start.shape:
                tensor.copy_(start)
        self._module.zero_grad()
        recording = Recording(self._module, self._parameters.values(), len(records), batch_gradient=explain)
        try:
            with seeded(seed), torch.enable_grad():
                before = _random_position()
                self._loss(records, seed).backward()
                drew = _random_position() != before
            rows = recording.rows(watched, watched + 1)
            unexplained = self._unexplained(recording.rows(0, len(records))) if explain else {}
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"DPSGD tries training_step on made-up records before it trains, and that failed with {error!r}. "
                "The step must accept any batch size, and records with any values."
            ) from error
        finally:
            recording.close()
        row = torch.cat([value.flatten().float() for value in rows.values()]) if rows else torch.zeros(1)
        if not row.isfinite().all():
            raise UsageError(
                "DPSGD cannot check this training_step, because its gradient on made-up records is not finite."
            )
        state = [tensor.clone() for tensor in self._state()] if explain else []
        return _Outcome(row, state, unexplained, drew, recording.widths)

    def _unexplained(self, rows: dict[torch.Tensor, torch.Tensor]) -> dict[str, torch.Tensor]:
        gradients = {name: p.grad.float() for name, p in self._parameters.items() if p.grad is not None}
        whole = math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))
        found = {}
        for name, gradient in gradients.items():
            parameter = self._parameters[name]
            rest = gradient - rows[parameter].float().sum(dim=0) if parameter in rows else gradient
            exact = parameter.device.type == "cpu" and parameter.dtype.itemsize >= 4
            if rest.norm() > (1e-4 if exact else 5e-2) * (gradient.norm() + 0.1 * whole):
                found[name] = rest
        return found


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape != second.shape or bool((first - second).norm() > 1e-4 * first.norm())


def _random_position() -> list[Any]:
    return [state.numpy().tobytes() if isinstance(state, torch.Tensor) else state for state in random_state().values()]
