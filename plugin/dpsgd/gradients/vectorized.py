"""The gradients of many units at once, from a step that is mapped over them with `torch.vmap`.

Each unit gets its own view of each parameter, so one ordinary backward pass gives a gradient for each unit.

Guarantee: whatever differs between units passes only through operations that `operations.py` lists as equal to a loop
over the units. Anything else raises, also if the step catches the exception.
"""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_wgt.devices import copy_for
from lightning_wgt.dpsgd.batches import Each, Stack, is_text, map_fields
from lightning_wgt.dpsgd.clipping import Gradients, added
from lightning_wgt.dpsgd.gradients.aliases import call_following_writes, require_current
from lightning_wgt.dpsgd.gradients.layers import ARGUMENTS, LayerCall
from lightning_wgt.dpsgd.gradients.operations import DESCRIBING, LISTED, TAKING_SINGLE_NUMBERS, unlisted
from lightning_wgt.dpsgd.gradients.tracing import Private, Trace
from lightning_wgt.randomness import device_generator

_OVER_ALL_VALUES: dict[Any, Any] = {
    torch.max: torch.amax, torch.Tensor.max: torch.amax, torch.min: torch.amin, torch.Tensor.min: torch.amin,
}  # fmt: skip
"""Values that tie share the gradient. vmap's rule for `max` would give it all to the first, and that for `amax` not."""
_WRAPPING = (torch.ops.aten.lift_fresh.default, torch.ops.aten.empty.memory_format)
"""What `torch.from_numpy` and `torch.Tensor([...])` call. They make a constant, and no mode of functions sees them."""


class MappedStep(Trace):
    """One forward and one backward pass over a stack. Any exception means that the step needs a loop."""

    def __init__(self, parameters: list[torch.Tensor], stack: Stack, *, keeps_batch_axis: bool) -> None:
        super().__init__(keeps_batch_axis=keeps_batch_axis)
        self._parameters, self._stack = {id(parameter): parameter for parameter in parameters}, stack
        self._device = parameters[0].device
        self._views: dict[int, torch.Tensor] = {}
        self._calls: list[LayerCall] = []
        self._generators = [own for own in (torch.default_generator, device_generator()) if own is not None]
        self._level, self._seeds = 0, self._initial_seeds()
        self._errors: list[Exception] = []

    def run(self, step: Callable[[Any], tuple[torch.Tensor, Any]]) -> tuple[Gradients, Stack]:
        """`step` maps a batch to its loss and to whatever else it reports, which comes back as a stack."""
        units, reported = self._stack.units, []

        def on_one_unit(position: torch.Tensor) -> torch.Tensor:
            self._level = _functorch.maybe_get_level(position)
            batch = map_fields(self._field_of_one, self._stack.fields)
            hooks = disable_saved_tensors_hooks("it uses activation checkpointing, or hooks on saved tensors")
            try:
                with hooks, _UnseenCode(self._errors), self:
                    loss, report = step(batch)
            finally:
                if self._errors:  # The step may have caught it, and gone a way that it would not go in the loop.
                    raise self._first_error()
            reported.append(map_fields(self._field_of_all, report))
            return loss

        versions = [parameter._version for parameter in self._parameters.values()]
        losses = torch.vmap(on_one_unit, randomness="different")(torch.empty(units))
        if versions != [parameter._version for parameter in self._parameters.values()]:
            # The units' views share memory, so each saw the others' writes.
            raise TypeError("it writes to a parameter")
        losses.sum().backward()
        if any(parameter.grad is not None for parameter in self._parameters.values()):
            raise TypeError("it uses a parameter in code that vmap cannot follow")
        parts = [(self._parameters[key], view.grad) for key, view in self._views.items()]
        gradients: Gradients = {}
        for parameter, part in [*parts, *(found for call in self._calls for found in call.found)]:
            if part is not None and id(parameter) in self._parameters:
                gradients[parameter] = added(gradients[parameter], part, parameter) if parameter in gradients else part
        return gradients, Stack(reported[0], units, self._stack.size)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIBING and type(args[0]) is torch.Tensor:  # Most calls are these, and they read no values.
            return func(*args, **kwargs or {})
        try:
            with torch._C._DisableTorchDispatch():  # This call is seen, so `_UnseenCode` must let it pass.
                return super().__torch_function__(func, types, args, kwargs)
        except Exception as error:
            self._errors.append(error)
            raise

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("generator") is not None or self._initial_seeds() != self._seeds:
            raise TypeError("it sets its own seed")  # With a known seed, a unit's draws would depend on its position.
        if func is torch.zeros and _is_monai_s_one_hot():  # It goes on to write a unit's labels into these.
            like = func(*args, **kwargs)
            return self._of_one(like.new_zeros(self._stack.units, *like.shape))
        name = unlisted(func, args, kwargs)
        operands: list[torch.Tensor] = []
        if name is None and func in ARGUMENTS and torch.is_grad_enabled():
            call = LayerCall(func, dict(zip(ARGUMENTS[func], args, strict=False)) | kwargs)
            is_trained = id(call.weight) in self._parameters and isinstance(call.bias, torch.nn.Parameter | None)
            if is_trained and self.is_from_record(call.input) and call.has_formula:
                require_current(self._argument(call.input, operands))
                self._calls.append(call)
                return self._of_one(call.forward(self._of_all(call.input)))
        args = [self._argument(value, operands) for value in args]
        kwargs = {option: self._argument(value, operands) for option, value in kwargs.items()}
        if name is not None:
            return self._of_constants(name, lambda: func(*args, **kwargs), operands)
        if LISTED.get(func) not in TAKING_SINGLE_NUMBERS and not all(operand.ndim for operand in operands):
            raise TypeError(f"it uses {func.__name__} with a single number of a record")
        if func is torch.empty:  # Stochastic depth fills it with random numbers, which must differ between units.
            like = func(*args, **kwargs)
            return self._of_one(like.new_empty(self._stack.units, *like.shape))
        if not operands:
            return func(*args, **kwargs)
        if func == torch.Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return func(self._of_all(args[0]))  # Under vmap, every tensor would claim to need no gradient.
        if func is torch.Tensor.view:
            func = torch.Tensor.reshape  # The values may lie in another order in memory than the step's author knew.
        elif func in _OVER_ALL_VALUES and len(args) == 1 and not kwargs:
            func = _OVER_ALL_VALUES[func]
        elif func is functional.embedding:  # vmap joins the units' tables, so too large an index would reach the next.
            args = (_checked(args[0], len(args[1])), *args[1:])
        elif func is functional.one_hot:  # vmap would give a row of zeros where the loop raises.
            args = (_checked(args[0], kwargs.get("num_classes", args[-1])), *args[1:])
        return call_following_writes(func, args, kwargs, operands)

    def _of_constants(self, name: str, call: Callable[[], Any], operands: list[torch.Tensor]) -> Any:
        """vmap has no part in an operation that is the same for all units and draws nothing, so it needs no listing."""
        if not operands:
            states, result = [generator.get_state() for generator in self._generators], call()
            has_drawn = not all(map(torch.equal, states, (generator.get_state() for generator in self._generators)))
            self._argument(result, operands)
            if not has_drawn and not operands:
                return result
        raise TypeError(f"it uses {name}")

    def _first_error(self) -> Exception:
        del self._errors[1:]  # An error holds this object through its traceback, and with it all the step's tensors.
        return self._errors.pop()

    def _initial_seeds(self) -> list[int]:
        return [generator.initial_seed() for generator in self._generators]

    def _argument(self, value: Any, operands: list[torch.Tensor]) -> Any:
        """`value` with each unit's own view of a parameter. What differs between units is added to `operands`."""
        if not isinstance(value, torch.Tensor):
            if type(value) in (list, tuple):
                return type(value)([self._argument(item, operands) for item in value])
            return value
        if type(value) is Private:
            raise TypeError("it uses a metric's value, or a tensor that was kept")
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(f"it uses a {type(value).__name__}, which is not a plain tensor")
        if id(value) in self._parameters:
            if id(value) not in self._views:
                self._views[id(value)] = torch.nn.Parameter(value.detach().expand(self._stack.units, *value.shape))
            value = self._of_one(self._views[id(value)])
        if (level := _functorch.maybe_get_level(value)) > self._level:
            raise TypeError("it uses torch.func itself")
        if level == self._level:
            operands.append(value)
        return value

    def _of_one(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the code under vmap sees of a tensor whose first axis runs over the units."""
        return _functorch._add_batch_dim(tensor, 0, self._level)

    def _of_all(self, tensor: torch.Tensor) -> torch.Tensor:
        return _functorch._remove_batch_dim(tensor, self._level, self._stack.units, 0)

    def _field_of_one(self, field: Any) -> Any:
        if not isinstance(field, Each):
            # It is a copy, because a loop may need the field after a step has changed it.
            return self.note(self._of_one(copy_for(self._device, field)))
        if not is_text(first := field.values[0]):
            raise TypeError(f"its batch holds a {type(first).__name__}, which is not a plain tensor")
        return type(first)(_UnknownText(self._errors) for _ in first)

    def _field_of_all(self, field: Any) -> Any:
        if isinstance(text := field[0] if is_text(field) else field, _UnknownText):
            text.refuse()
        return self._of_all(field).detach() if isinstance(field, torch.Tensor) else Each([field] * self._stack.units)


def _is_monai_s_one_hot() -> bool:
    callers = itertools.islice(traceback.walk_stack(None), 4)
    return any(
        (own.f_globals["__name__"], own.f_code.co_name) == ("monai.networks.utils", "one_hot") for own, _ in callers
    )


def _checked(indices: torch.Tensor, count: int) -> torch.Tensor:
    """Raises unless all lie in `range(count)`. A comparison would make the host wait for a GPU."""
    return torch.arange(count, device=indices.device).index_select(0, indices.flatten()).reshape(indices.shape)


class _UnseenCode(TorchDispatchMode):
    """Refuses the operations that reach torch's kernels without passing `MappedStep`, which would check them."""

    def __init__(self, errors: list[Exception]) -> None:
        super().__init__()
        self._errors = errors

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRAPPING:
            return func(*args, **kwargs or {})
        self._errors.append(TypeError("it runs TorchScript, or other code that cannot be followed"))
        raise self._errors[-1]


class _UnknownText:
    """Stands for a text field, which vmap cannot vary. A step that looks at it fails, and is then run in a loop."""

    def __init__(self, errors: list[Exception]) -> None:
        self._errors = errors

    def refuse(self, *_: Any) -> Any:
        self._errors.append(TypeError("it reads a text field of the batch"))
        raise self._errors[-1]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str  # So that `isinstance` sends the step the same way as in the loop.

    __eq__ = __hash__ = __repr__ = __bool__ = refuse
