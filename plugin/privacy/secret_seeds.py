"""Secret seeds for the random numbers that user code draws while it handles private records."""

import random
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_wgt.randomness import device_generator, global_generators_put_back, seed_device
from lightning_wgt.user_objects import reachable

# Where torch's CPU generator keeps the 624 words of its Mersenne Twister, each in 8 bytes.
_TWISTER_WORDS = slice(3, 3 + 624)
# Modules in other places than these are the user's own.
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def generators_in(owner: Any) -> list[Any]:
    """The random generators that an object holds, or that its code finds in its class or in a module's globals."""
    held = reachable([owner]).state if hasattr(owner, "__dict__") else []
    classes = {kind for own in set(map(type, held)) for kind in own.__mro__}
    code = [value for value in (*held, *(v for k in classes for v in vars(k).values())) if type(value) is FunctionType]
    namespaces = [*map(vars, classes), *{id(f.__globals__): f.__globals__ for f in code}.values()]
    namespaces += [vars(module) for module in list(sys.modules.values()) if _is_the_user_s(module)]
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    found = [value for value in (*held, *(v for names in namespaces for v in names.values())) if type(value) in kinds]
    return list({id(value): value for value in found}.values())


def _is_the_user_s(module: Any) -> bool:
    return type(module) is ModuleType and _has_own_file(module)


@cache
def _has_own_file(module: ModuleType) -> bool:
    return not str(vars(module).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED)


def reseed(key: int, own: Sequence[Any] = (), *, torch_key: int | None = None) -> None:
    """Start the global generators, and a user's `own`, from a 256-bit key. Those of torch may have their own key."""
    of_device = np.random.SeedSequence(key if torch_key is None else torch_key, spawn_key=[1])
    seed_device(int(of_device.generate_state(1, np.uint64)[0]))
    generators: list[Any] = [torch.default_generator, np.random, random, *own]
    for number, generator in enumerate(generators):
        is_torch = isinstance(generator, torch.Generator)
        seeds = np.random.SeedSequence([torch_key if is_torch and torch_key is not None else key, number])
        words = seeds.generate_state(8)
        if is_torch:
            generator.manual_seed(int(words.view(np.uint64)[0]))
            if generator.device.type == "cpu":  # It reads only 32 bits of a seed, which could all be tried.
                state = generator.get_state()
                state.numpy().view(np.uint64)[_TWISTER_WORDS] = seeds.generate_state(632)[8:]
                generator.set_state(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seeds).state
        else:
            generator.seed(words.tobytes() if generator is random or isinstance(generator, random.Random) else words)


def seeded_apart(items: Sequence[Any], key: int) -> Iterator[Any]:
    """Yield each item under seeds of its own, so code that sets a seed for one cannot fix the draws for the next."""
    seeds = np.random.default_rng(key).integers(2**32, size=(len(items), 3)).tolist()
    on_device = device_generator()
    for item, (of_torch, of_numpy, of_python) in zip(items, seeds, strict=True):
        torch.default_generator.manual_seed(of_torch)
        if on_device is not None:
            on_device.manual_seed(of_torch)
        np.random.seed(of_numpy)
        random.seed(of_python)
        yield item


@contextmanager
def secretly_seeded(key: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """For code that draws random numbers while it handles private records, such as dropout or a random flip.

    With a known seed, one more record would shift the draws of every record after it, and so change far more than
    its own term. The generators are put back afterwards, because how far they have moved depends on the data.
    """
    with ExitStack() as undo:
        undo.enter_context(global_generators_put_back())
        for generator in own:
            if isinstance(generator, np.random.Generator):
                undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
            else:
                undo.callback(generator.set_state, generator.get_state())
        reseed(key, own)
        yield
