"""Running the user's step on each unit alone. A unit is one record, or all that was drawn of one patient.

Guarantee: each gradient that comes out of here is computed from one unit, the weights and secret random numbers.
Assumes: user code carries nothing that affects training from one call to the next, not even a count of the calls.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_wgt.data.records import image_and_label
from lightning_wgt.devices import all_32_bits, keep_freed_memory
from lightning_wgt.dpsgd.batches import Stack, joined, map_fields, stacked
from lightning_wgt.dpsgd.clipping import Gradients
from lightning_wgt.dpsgd.gradients.advice import AdvisingTrace
from lightning_wgt.dpsgd.gradients.chunks import Chunks, MeasuredStep
from lightning_wgt.dpsgd.gradients.module_state import (
    SavedWeights,
    attributes_of,
    gradient_hooks_suspended,
    requeue_postponed,
    schedules_of,
    update_spectral_norms,
)
from lightning_wgt.dpsgd.gradients.reports import Reports
from lightning_wgt.dpsgd.gradients.tracing import Private, Trace, graph_holding_no_originals, mark_private
from lightning_wgt.dpsgd.gradients.vectorized import MappedStep
from lightning_wgt.dpsgd.head_statistics import Units
from lightning_wgt.dpsgd.trainer_checks import without_peers
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, reseed, secretly_seeded
from lightning_wgt.trainers import changes_undone

_MANY_SHAPES = 4
_CARRIES = (
    "DPSGD cannot train this module: training_step uses a value that comes from other records, such as a memory bank, "
    "a running mean, a count of its own calls, a scheduler that it steps or a statistic of the whole batch, so ε would "
    "be false. Compute the loss from the batch and the weights alone, and base schedules on self.global_step."
)


class _Call(NamedTuple):
    gradients: Gradients | None
    """None if no backward pass was made."""
    report: Stack
    loss: torch.Tensor | None = None
    keeps_tensors: bool = False
    keeps_records: bool = False
    keeps_batch_axis: bool = False
    has_16_bits: bool = False
    sets_attributes: bool = False


class UnitSteps:
    """`batch` is the expected number of units in a batch, which is public."""

    def __init__(self, trainer: Any, training_step: Callable[..., Any], noise: NoiseSource, batch: int) -> None:
        self.latest_batch: list[Stack] = []
        """The tensors that the step was given in the latest batch, after the batch hooks."""
        self._trainer, self._module, self._training_step = trainer, trainer.lightning_module, training_step
        self._noise, self._reports, self._batch = noise, Reports(self._module), batch
        self._chunks: dict[Hashable, Chunks] = {}
        self._epoch, self._said, self._generators = None, set[str](), list[Any]()
        self._watched = list[torch.Tensor]()
        self._is_new = self._has_looped = True
        keep_freed_memory()

    def run(
        self, stacks: list[Stack], args: Any, trained: list[torch.Tensor], add: Callable[[Gradients, Stack], Any]
    ) -> dict[str, Any]:
        """Hand each unit and its gradient to `add`, once. Returns the step's output for the whole batch."""
        reports = self._each_unit(stacks, args, trained, add)
        update_spectral_norms(self._module)
        self.latest_batch = [report._replace(fields=report.fields["batch"]) for report in reports]
        return self._reports.pass_on([report._replace(fields=report.fields["calls"]) for report in reports])

    def inputs_of(self, head: LinearHead, stacks: list[Stack], trained: list[torch.Tensor]) -> list[Units]:
        """What the step gives to `head` for each unit, and the unit's labels. Gradients and logs are dropped."""
        args = [0] * is_param_in_hook_signature(self._module.training_step, "batch_idx", min_args=2)
        with head.register_forward_pre_hook(lambda _, inputs: self._watched.append(inputs[0].detach())):
            reports = self._each_unit(stacks, args, trained, lambda *_: None)
        return [
            Units.of(head, report.fields["watched"].float().cpu(), _labels_in(report), report.size)
            for report in reports
            if report.fields["watched"] is not None
        ]

    def _each_unit(
        self, stacks: list[Stack], args: Any, trained: list[torch.Tensor], add: Callable[[Gradients, Stack], Any]
    ) -> list[Stack]:
        self._args, self._trained, reports = args, trained, list[Stack]()
        obstacles, schedules, to_repeat = list[str](), schedules_of(self._trainer), []
        with self._isolated():
            # The loop rounds otherwise than a mapped call, so which of them a unit gets must not depend on the others
            # in the sample. Each stack is therefore tried by itself.
            for stack in stacks:
                first, keeps = self._first_of(stack, len(reports))
                obstacles += ["it keeps a value or sets an attribute"] * keeps
                if first.sets_attributes and first.loss is not None:
                    to_repeat.append((stack, len(reports), first.loss))
                # When a step keeps something may depend on earlier units, as when it fills a list. Where rounding is
                # coarse, the loop then runs only for what the step keeps, and the gradients are mapped as always.
                is_coarse = first.has_16_bits or not trained[0].is_cpu
                is_twice = keeps and first.sets_attributes and is_coarse
                start, maps, added = 0, not keeps, self._added_apart(stack, len(reports), first, add) if is_twice else 0
                while start < stack.units:
                    if maps:
                        try:
                            call = self._mapped(stack, start, len(reports), first.keeps_batch_axis)
                        except torch.OutOfMemoryError:
                            raise
                        except Exception as error:
                            maps = False
                            obstacles.append(str(error).split(". ")[0].partition("\n")[0] or type(error).__name__)
                            continue
                    else:
                        call = self._alone(stack, start, len(reports)) if start or first.gradients is None else first
                    if stack is stacks[-1] and start + call.report.units == stack.units:
                        self._weights.end_calls()  # Their copy makes room for the sum.
                    if start >= added:
                        add(call.gradients or {}, stack.between(start, start + call.report.units))
                    reports.append(call.report)
                    start += call.report.units
                    del call
            for stack, number, loss in to_repeat[:1]:
                self._require_same_loss(stack, number, loss)
            if schedules_of(self._trainer) != schedules:
                raise UsageError(_CARRIES)
        if sum(stack.size == 1 for stack in stacks) > _MANY_SHAPES and not trained[0].is_cpu:
            self._say("shapes", "On a GPU, DPSGD pads the records of each shape to a whole batch. Give them one size.")
        self._is_new, self._has_looped = False, bool(obstacles)
        if obstacles:
            self._say("loop", (
                f"DPSGD cannot run training_step on many records at once ({obstacles[0]}), so it runs them in a loop. "
                "The result is the same, but a step takes 3 to 15 times as long."
            ))  # fmt: skip
        return reports

    def after_batch_hooks(self, stacks: list[Stack]) -> Any:
        """The whole batch, for hooks that look at it, with the batch hooks applied to each unit."""
        with self._isolated(), torch.no_grad(), Trace():
            units = []
            self._weights.begin_call()
            for stack in stacks:
                for index in range(stack.units):
                    self._reports.begin(lambda value: value)
                    units.append(stacked([self._transferred(stack.unit(index))], stack.size))
        return joined(units)[0]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        trainer = self._trainer
        if self._epoch != trainer.current_epoch:
            self._epoch = trainer.current_epoch
            self._generators = generators_in(self._module) + generators_in(trainer.datamodule)
        self._weights, self._key = SavedWeights(self._module), self._noise.key()
        with ExitStack() as stack:
            stack.enter_context(requeue_postponed(trainer))
            stack.enter_context(secretly_seeded(self._key, self._generators))
            if trainer.strategy.root_device.type == "cpu":  # Its chunks vary in size, unless they have 16 bits.
                stack.enter_context(all_32_bits())
            stack.enter_context(gradient_hooks_suspended(self._weights.parameters))
            stack.enter_context(without_peers(trainer.strategy))
            stack.enter_context(self._reports.collecting())
            stack.callback(self._weights.end_calls)
            stack.callback(torch.nn.Module.zero_grad, self._module)  # No hook may find the last unit's raw gradient.
            # Lightning names the running hook there, and does not undo that when a hook fails under vmap.
            stack.callback(setattr, self._module, "_current_fx_name", self._module._current_fx_name)
            yield

    def _begin_call(self, number: int) -> None:
        # Each call's `number` gives it other draws from torch.
        # vmap cannot draw from NumPy or Python for each unit. So all units get the same draws from them, in a loop too,
        # and it does not matter which units share a call.
        reseed(self._key, self._generators, torch_key=self._key + number)
        self._weights.begin_call()
        for parameter in self._weights.parameters:
            parameter.grad = None

    def _transferred(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._module._call_batch_hook("on_before_batch_transfer", batch, 0)
        return self._module._apply_batch_transfer_handler(batch, self._trainer.strategy.root_device)

    def _step(self, batch: Any, note: Any = None) -> tuple[Any, Any]:
        self._reports.begin(note)
        self._watched = []
        batch = self._transferred(batch)
        output = self._training_step(batch, *self._args)
        calls = self._reports.end(output)
        loss = output["loss"] if isinstance(output, Mapping) else output
        rows, self._watched = [inputs.reshape(-1, inputs.shape[-1]) for inputs in self._watched], []
        tensors = map_fields(lambda v: v if torch.is_tensor(v) else None, batch)
        return loss, {"calls": calls, "batch": tensors, "watched": torch.cat(rows) if rows else None}

    def _first_of(self, stack: Stack, number: int) -> tuple[_Call, bool]:
        """Its first unit alone, and whether the step keeps something. What it kept under vmap would be useless."""
        first = self._watched_alone(stack, number)
        if not first.sets_attributes and (first.keeps_records or not first.keeps_tensors):
            return first, first.keeps_tensors
        # Whether a cache had to be filled depends on earlier units. What a second call leaves behind does not.
        with changes_undone(self._trainer):
            second = self._watched_alone(stack, number)
        return first, second.keeps_tensors or second.sets_attributes

    def _watched_alone(self, stack: Stack, number: int) -> _Call:
        before = attributes_of(self._trainer)
        call = self._alone(stack, 0, number, None if self._has_looped else before)
        return call._replace(sets_attributes=call.gradients is not None and attributes_of(self._trainer) != before)

    def _added_apart(self, stack: Stack, number: int, first: _Call, add: Callable[[Gradients, Stack], Any]) -> int:
        """Add the units' gradients from mapped calls that leave nothing behind. Returns for how many that worked."""
        start = 0
        while start < stack.units:
            try:
                with changes_undone(self._trainer):
                    call = self._mapped(stack, start, number + start, first.keeps_batch_axis)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # The loop takes the rest, and raises again if the step itself is at fault.
                break
            add(call.gradients or {}, stack.between(start, start + call.report.units))
            start += call.report.units
        return start

    def _mapped(self, stack: Stack, start: int, number: int, keeps_batch_axis: bool) -> _Call:
        form = stack.form, len(self._trained)
        if form not in self._chunks:  # This call's gradient is dropped, since no other unit gets a chunk of its size.
            self._begin_call(number)
            measured = MeasuredStep(self._trained, stack.between(start, start + 1), keeps_batch_axis=keeps_batch_axis)
            expected = max(self._batch // stack.size, 1)
            self._chunks[form] = Chunks.of(measured, measured.run(self._step)[0], expected, self._trained)
            del measured
        while True:
            chunk, units = (chunks := self._chunks[form]).cut(stack, start)
            self._begin_call(number)
            mapped = MappedStep(self._trained, chunk, keeps_batch_axis=keeps_batch_axis)
            gradients, report = mapped.run(self._step)
            if chunks.is_fixed or not mapped.has_16_bits:
                # A view of the report would keep the padding in memory.
                return _Call(gradients, report if units == chunk.units else report.between(0, units).copied())
            self._chunks[form] = chunks._replace(is_fixed=True)

    def _alone(
        self, stack: Stack, index: int, number: int, attributes: Any = None, keeps_batch_axis: bool = False
    ) -> _Call:
        """Given the earlier `attributes`, it spares the backward pass if the call has left nothing behind."""
        self._begin_call(number)
        trace = AdvisingTrace(keeps_batch_axis=keeps_batch_axis)
        gradients: Gradients | None = None
        try:
            with nullcontext() if attributes is None else graph_holding_no_originals():
                loss, report = self._forward(trace, stack, index)
            if attributes is None or trace.kept() or attributes_of(self._trainer) != attributes:
                if loss is not None and loss.requires_grad:
                    loss.backward()
                gradients = {p: p.grad.to_dense()[None] for p in self._trained if p.grad is not None}
        except Exception:
            if attributes is not None:  # torch.func, for one, cannot run with such a graph.
                return self._alone(stack, index, number)
            if keeps_batch_axis or stack.size > 1 or not trace.has_squeezed:
                raise
            # This is not remembered, or one record's failure would change what the step computes for all later ones.
            return self._alone(stack, index, number, keeps_batch_axis=True)
        loss = None if loss is None else loss.detach()
        if not number and (name := self._weights.first_changed(compares_values=self._is_new)):
            self._say(name, (
                f"training_step writes to {name}. DPSGD throws that away, as it could carry private values without "
                "noise. A parameter that follows only other weights, as a teacher's does, can be set in "
                "on_train_batch_end."
            ))  # fmt: skip
        self._weights.put_back_replaced()
        kept = [tensor for tensor in trace.kept() if not self._weights.holds(tensor)]
        mark_private(from_records := list(filter(trace.is_from_record, kept)))
        for advice in trace.advice:
            self._say(advice, advice)
        return _Call(gradients, report, loss, bool(kept), bool(from_records), keeps_batch_axis, trace.has_16_bits)

    def _forward(self, trace: Trace, stack: Stack, index: int) -> tuple[torch.Tensor | None, Stack]:
        """Both results are copies, so only the user's code can still hold a tensor that `trace` has seen."""
        batch = map_fields(trace.note, stack.unit(index))
        with trace:
            loss, report = self._step(batch, trace.note)
        if type(loss) is Private:
            raise UsageError(_CARRIES)
        with torch.no_grad():
            report = stacked([map_fields(_plain, report)], stack.size)
        return None if loss is None else loss.clone(), report

    def _require_same_loss(self, stack: Stack, number: int, loss: torch.Tensor) -> None:
        """Python numbers cannot be traced. If one has carried a value, the first unit's loss is now another."""

        def repeated() -> torch.Tensor:
            with changes_undone(self._trainer):
                again = self._alone(stack, 0, number).loss
            return loss + torch.inf if again is None else again

        # Two repeats start from one state. If even they differ, the step has a random source of its own.
        if not _is_close(again := repeated(), loss) and _is_close(again, repeated()):
            raise UsageError(_CARRIES)

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            notify(message)


def _labels_in(report: Stack) -> torch.Tensor | None:
    with suppress(UsageError, AttributeError):  # The batch has another form than (images, labels).
        batch = report.fields["batch"]
        return image_and_label({"image": None, **batch} if isinstance(batch, Mapping) else batch)[1].cpu()
    return None


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, equal_nan=True)


def _plain(value: Any) -> Any:
    return value.detach().as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
