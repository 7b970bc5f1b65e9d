"""Every operation that the fast path lists, beside a plain loop, for each record of a chunk."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import warnings

import pytest
import torch
from dpsgd.operation_cases import CASES, RANDOM_CASES, Operand, index, real
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.clipping import Factored
from lightning_wgt.dpsgd.gradients import operations
from lightning_wgt.dpsgd.gradients.operations import LISTED, OPTIONS, TAKING_SINGLE_NUMBERS
from lightning_wgt.dpsgd.gradients.vectorized import MappedStep

RECORDS = ("plain", "tied", "broken", "blank", "plain")
NOT_DIFFERENTIABLE = {"batch_norm": (1, 2), "instance_norm": (1, 2), "nll_loss": (2,), "cross_entropy": (2,)}


class Seeing(MappedStep):
    def __torch_function__(self, func, *others, **options):
        self.seen = {func, *getattr(self, "seen", ())}
        return super().__torch_function__(func, *others, **options)


@functools.cache
def slopes(shape):
    return torch.linspace(1, 2, shape.numel()).view(shape)


def filled(value, values):
    if isinstance(value, tuple | list):
        return type(value)(filled(item, values) for item in value)
    return values[value] if isinstance(value, Operand) else value


def in_both_ways(func, args, kwargs, roles, records=RECORDS):
    """For each record, the outputs and gradients from the fast path and from a loop.

    An operand is a trained `"parameter"`, a `"constant"`, or comes from the `"record"`. Then a parameter of zeros is
    added to it, whose gradient is the operand's own.
    """
    operands = list(roles)
    fields = [torch.stack([operand.draw(record) for record in records]) for operand in operands]
    parameters = {
        operand: nn.Parameter(field[0].clone() * (roles[operand] == "parameter"))
        for operand, field in zip(operands, fields, strict=True)
        if roles[operand] in ("parameter", "record") and operand.is_float
    }
    trained = [nn.Parameter(torch.zeros(())), *parameters.values()]
    writes = func.__name__.endswith("_") or kwargs.get("inplace", False)

    def step(batch):
        values = {}
        for operand, own, field in zip(operands, batch, fields, strict=True):
            if roles[operand] == "parameter":
                values[operand] = parameters[operand].clone() if writes else parameters[operand]
            elif roles[operand] == "constant":
                values[operand] = field[0].clone()
            else:
                values[operand] = own + parameters[operand] if operand in parameters else own
        result = func(*filled(args, values), **{name: filled(value, values) for name, value in kwargs.items()})
        outputs = (
            list(result) if isinstance(result, tuple) else [result.zero_() if "empty" in func.__name__ else result]
        )
        outputs += list(values.values())[:1] * (writes or func.__name__ == "__setitem__")
        made = [output for output in outputs if torch.is_tensor(output)]
        terms = [(t * slopes(t.shape)).sum() for t in made if t.is_floating_point()]
        return sum(terms, trained[0] * 1), {
            place: t.detach() if torch.is_tensor(t) else str(t) for place, t in enumerate(outputs)
        }

    stack = Stack(fields, len(records), 1)
    mapped = Seeing(trained, stack, keeps_batch_axis=False)
    gradients, report = mapped.run(step)
    assert func in mapped.seen
    rows = [gradients.get(p, torch.zeros(len(records), *p.shape)) for p in trained]
    rows = [row.backprops.mT @ row.matrices[0] if isinstance(row, Factored) else row for row in rows]
    fast, slow = [], []
    for unit in (unit for unit, record in enumerate(records) if record != "broken"):  # It must only spare the others.
        own = [row[unit].reshape(p.shape) for row, p in zip(rows, trained, strict=True)]
        fast.append([*report.unit(unit).values(), *own])
        loss, outputs = step(stack.unit(unit))
        slow.append([*outputs.values(), *torch.autograd.grad(loss, trained, materialize_grads=True)])
    return fast, slow


def role_choices(func, args, kwargs):
    """All operands from the record, the numbers all trained, and each operand by itself in the other roles."""
    operands = list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Operand)))
    fixed = [args[place] for place in NOT_DIFFERENTIABLE.get(func.__name__, ()) if place < len(args)]
    fixed += [kwargs.get(name) for name in ("weight", "pos_weight") if "entropy" in func.__name__]
    fixed += [kwargs.get("attn_mask")] * ("product" in func.__name__)
    trainable = [operand for operand in operands if operand.is_float and operand not in fixed]
    own = {operand: "record" if operand in trainable else "fixed record" for operand in operands}
    choices = [own, own | dict.fromkeys(trainable, "parameter"), own | dict.fromkeys(trainable[1:], "parameter")]
    choices += [own | dict.fromkeys(operands[1:], "constant")]
    choices += [choices[2] | dict.fromkeys(set(operands[1:]) - set(trainable), "constant")]
    if len(operands) < 6:
        choices += [own | {operand: "constant"} for operand in operands[len(operands) == 1 :]]
    return [choice for number, choice in enumerate(choices) if choice not in choices[:number]]


def differences(func, args, kwargs):
    """Raises if the fast path cannot take the case with all operands from the record, or all trained."""
    found = []
    for number, roles in enumerate(role_choices(func, args, kwargs)):
        try:
            fast, slow = in_both_ways(func, args, kwargs, roles)
        except RuntimeError:  # vmap cannot write a record's values into a constant, say. The step then gets the loop.
            if number == 0 or set(roles.values()) == {"parameter"}:
                raise
            continue
        for place, (first, second) in enumerate(zip(fast, slow, strict=True)):
            if not all(is_close(*pair) for pair in zip(first, second, strict=True)):
                found.append((func, args, kwargs, list(roles.values()), place))
    return found


def is_close(first, second):
    if not torch.is_tensor(first):
        return first == second
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.equal(second):
        return True
    first, second = (tensor.double().nan_to_num(1e300, 1e300, 1e300) for tensor in (first, second))
    return torch.allclose(first, second, rtol=1e-3, atol=2e-4)


@pytest.fixture(autouse=True)
def _without_remarks_on_speed():
    with warnings.catch_warnings(action="ignore"):
        yield


def test_every_listed_operation_and_option_has_a_case():
    assert set(LISTED.values()) == {*CASES, *RANDOM_CASES}
    used = set()
    for func, name in LISTED.items():
        given = {option for _, kwargs in CASES.get(name, []) + RANDOM_CASES.get(name, []) for option in kwargs}
        if inspect.isfunction(func) and not hasattr(func, "__wrapped__"):
            signature = inspect.signature(func)
            for args, _ in CASES.get(name, []) + RANDOM_CASES.get(name, []):
                given |= set(list(signature.parameters)[: len(args)])
            assert set(signature.parameters) & OPTIONS <= given, name
        used |= given
    assert used >= OPTIONS


@pytest.mark.parametrize("name", sorted(CASES))
def test_values_and_gradients_are_those_of_a_loop(name):
    funcs = [func for func in LISTED if LISTED[func] == name]
    assert [found for func in funcs for case in CASES[name] for found in differences(func, *case)] == []


def differences_with_single_numbers(name):
    """Each case again, with each operand in turn and then all of them as a tensor without axes."""
    found, compared = [], 0
    for func, (args, kwargs) in itertools.product((f for f in LISTED if LISTED[f] == name), CASES[name]):
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Operand)]
        for chosen in dict.fromkeys([*((operand,) for operand in operands), tuple(operands)]):
            swapped = {own: dataclasses.replace(own, shape=()) if own in chosen else own for own in operands}
            case = filled(args, swapped), {option: filled(value, swapped) for option, value in kwargs.items()}
            with contextlib.suppress(Exception):  # The case does not fit this shape.
                found += differences(func, *case)
                compared += 1
    return found, compared


@pytest.mark.parametrize("name", sorted(TAKING_SINGLE_NUMBERS))
def test_tensors_without_axes_give_what_they_give_in_a_loop(name):
    found, compared = differences_with_single_numbers(name)
    assert (found, compared > 0) == ([], True)


@pytest.mark.parametrize(
    ("func", "args", "kwargs"),
    [
        (torch.roll, (real(), 1), {}),
        (torch.index_select, (real(3, 4), 0, index(3)), {}),
        (torch.Tensor.__getitem__, (real(3, 4), index(3)), {}),
        (torch.all, (real(3, 4),), {"dim": ()}),
        (torch.argmax, (real(3, 4),), {"keepdim": True}),
    ],
)
def test_forms_in_which_vmap_differs_go_to_the_loop(func, args, kwargs):
    with pytest.raises(TypeError, match=f"it uses {func.__name__} with"):
        differences(func, args, kwargs)


@pytest.mark.parametrize("name", sorted(RANDOM_CASES))
def test_each_record_draws_for_itself_as_in_a_loop(name, monkeypatch):
    monkeypatch.setattr(Operand, "draw", functools.cache(Operand.draw))
    for func, (args, kwargs) in itertools.product((f for f in LISTED if LISTED[f] == name), RANDOM_CASES[name]):
        choices = role_choices(func, args, kwargs)
        for roles in [*choices[:2], dict.fromkeys(choices[0], "constant")]:
            try:
                both = in_both_ways(func, args, kwargs, roles, ["plain"] * 80)
            except RuntimeError:  # vmap cannot draw for each record into a constant.
                assert "constant" in roles.values()
                continue
            fast, slow = (
                torch.stack([torch.cat([t.flatten() for t in row if torch.is_tensor(t)]) for row in rows]).double()
                for rows in both
            )
            spread = slow.std(dim=0).norm()
            assert spread > 0
            assert 0.7 < fast.std(dim=0).norm() / spread < 1.4
            assert (fast.mean(dim=0) - slow.mean(dim=0)).norm() < 0.5 * spread


def test_an_option_that_is_wrongly_listed_is_caught(monkeypatch):
    monkeypatch.setattr(operations, "OPTIONS", OPTIONS | {"padding_idx"})
    assert differences(functional.embedding, (index(3, 2, 5), real(3, 4)), {"padding_idx": 0})
