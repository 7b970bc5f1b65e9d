"""What a step passes to `self.log` and to torchmetrics: collected for each unit, and passed on once for the batch."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator

from lightning_wgt.dpsgd.batches import Stack, fields_of, joined, map_fields
from lightning_wgt.dpsgd.gradients.tracing import mark_private
from lightning_wgt.patches import patched

_REDUCTIONS: dict[Any, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}
_OUTPUT = (0, "output", 0)
_Key = tuple[int, str, int]
"""The id of what was called, the method or logged name, and how often that came before in the same step."""


@dataclass(frozen=True)
class _ResultOf:
    """A metric's value for the whole batch, which is known only when all units have run."""

    call: _Key
    field: int


class Reports:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._metrics = {id(m): m for m in module.modules() if isinstance(m, Metric | MetricCollection)}
        self._copies = {key: metric.clone() for key, metric in self._metrics.items()}
        self._calls: dict[_Key, Any] = {}
        self._results: dict[_Key, Any] = {}
        self._stand_ins: dict[_Key, Any] = {}
        self._note: Callable[[Any], Any] | None = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patched(self._module, "LightningModule.log", self._log))
            for metric in self._metrics.values():
                for method in ("forward", "update", "compute", "reset"):
                    stack.enter_context(patched(metric, f"Metric.{method}", partial(self._measure, metric, method)))
            yield

    def begin(self, note: Callable[[Any], Any] | None) -> None:
        """Start one call of the step. `note` is shown each metric's value, and is None under vmap."""
        self._note, self._calls, self._results = note, {}, {}

    def end(self, output: Any) -> dict[_Key, Any]:
        """All that this call has reported, with its `output`."""
        links = {id(v): _ResultOf(key, n) for key, r in self._results.items() for n, v in enumerate(fields_of(r))}
        calls = map_fields(lambda value: links.get(id(value), value), self._calls | {_OUTPUT: output})
        self.begin(None)
        return calls

    def pass_on(self, reports: list[Stack]) -> dict[str, Any]:
        """Make each collected call once, for all units together. Returns the step's output for the batch."""
        by_call: defaultdict[_Key, list[Stack]] = defaultdict(list)
        for report in reports:
            for key, fields in report.fields.items():
                by_call[key] += [] if fields is None else [report._replace(fields=fields)]
        results: dict[_Key, Any] = {}

        def resolved(value: Any) -> Any:
            return fields_of(results[value.call])[value.field] if isinstance(value, _ResultOf) else value

        outputs = by_call.pop(_OUTPUT)
        for key, stacks in by_call.items():
            if (target := self._metrics.get(key[0], self._module)) is self._module:
                reduce = stacks[0].unit(0)[1].get("reduce_fx")
                args, kwargs = map_fields(
                    resolved, joined(stacks, _REDUCTIONS.get(getattr(reduce, "__name__", reduce)))[0]
                )
                target.log(key[1], *args, **kwargs | {"batch_size": sum(stack.units * stack.size for stack in stacks)})
                continue
            for batch in joined(stacks, torch.clone if isinstance(target, BaseAggregator) else None):
                args, kwargs = map_fields(resolved, batch)
                results[key] = getattr(target, key[1])(*args, **kwargs)
        output = map_fields(resolved, joined(outputs)[0]) if outputs else torch.zeros(())
        return dict(output) if hasattr(output, "keys") else {"loss": output}

    def _add(self, target: Any, name: str, args: Any, kwargs: dict[str, Any]) -> _Key:
        key = (id(target), name, sum(earlier[:2] == (id(target), name) for earlier in self._calls))
        self._calls[key] = (args, kwargs)
        return key

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, Real):
            value = torch.tensor(float(value))
        elif type(value) is torch.Tensor and value.ndim and value.numel() == 1:
            value = value.reshape(())
        self._add(self._module, name, (value, *args), kwargs)

    def _measure(self, metric: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """The step sees a metric's value for its own unit only, so a metric cannot carry one record to the next."""
        key = self._add(metric, method, args, kwargs)
        if method in ("update", "reset"):
            return None
        if self._note is None:  # torchmetrics cannot run under vmap. If the step uses this value, it gets a loop.
            self._results[key] = self._stand_ins[key]
            return self._results[key]
        with warnings.catch_warnings(action="ignore"), torch._C.DisableTorchFunction():
            try:
                for (target, name, _), (earlier_args, earlier_kwargs) in self._calls.items():
                    if target == id(metric):
                        result = getattr(self._copies[id(metric)], name)(*earlier_args, **earlier_kwargs)
            except ValueError:  # Some metrics need two records.
                result = torch.tensor(torch.nan)
            self._copies[id(metric)].reset()
            self._stand_ins[key] = map_fields(lambda v: v.detach().clone() if torch.is_tensor(v) else v, result)
            mark_private(fields_of(self._stand_ins[key]))
        self._results[key] = map_fields(self._note, result)
        return self._results[key]
