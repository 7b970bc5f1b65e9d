"""The global random generators of torch, NumPy and Python. Privacy noise never comes from them."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch


@cache
def _installed_accelerator() -> tuple[str, Any] | None:
    # It counts the devices, because asking whether CUDA is available would make it unusable in forked processes.
    device = torch.accelerator.current_accelerator()
    if device is None or not (module := torch.get_device_module(device)).device_count():
        return None
    return device.type, module


def _accelerator() -> tuple[str, Any] | None:
    """The type of this process's GPU, and torch's module for it. A loader's forked worker cannot use its parent's."""
    found = _installed_accelerator()
    return None if found is None or getattr(found[1], "_is_in_bad_fork", bool)() else found


def _has_started(module: Any) -> bool:
    return getattr(module, "is_initialized", lambda: True)()


def device_generator() -> torch.Generator | None:
    """What draws the random numbers of this process's GPU, once that is in use."""
    kind, module = _accelerator() or (None, None)
    if module is None or not _has_started(module):
        return None
    return module._get_default_mps_generator() if kind == "mps" else module.default_generators[module.current_device()]


def seed_device(seed: int) -> None:
    """Seed every GPU, since a module may span several. One that has not started takes the seed when it does."""
    if accelerator := _accelerator():
        getattr(accelerator[1], "manual_seed_all", accelerator[1].manual_seed)(seed)


def random_state() -> dict[str, Any]:
    """In types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "python": random.getstate(),
    }
    if (accelerator := _accelerator()) and _has_started(accelerator[1]):
        state[accelerator[0]] = accelerator[1].get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if (accelerator := _accelerator()) and accelerator[0] in state:
        accelerator[1].set_rng_state(state[accelerator[0]])


@contextmanager
def global_generators_put_back() -> Iterator[None]:
    """A GPU that has not started has no state to save. It gets the CPU's seed, as it does from `torch.manual_seed`."""
    state, has_state, seed = random_state(), device_generator() is not None, torch.initial_seed()
    of_all_gpus = getattr(accelerator[1], "default_generators", ()) if (accelerator := _accelerator()) else ()
    states = [(generator, generator.get_state()) for generator in of_all_gpus if has_state]
    try:
        yield
    finally:
        for generator, own in states:
            generator.set_state(own)
        set_random_state(state)
        if not has_state:
            seed_device(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run the body from `seed`, and leave the generators as they were."""
    with global_generators_put_back():
        torch.default_generator.manual_seed(seed)
        seed_device(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


def state_of(own: Sequence[Any] = ()) -> str:
    """The state of the global generators and of a user's `own`, in a form that can be compared."""
    states = list(random_state().values())
    for generator in own:
        if isinstance(generator, np.random.Generator):
            states.append(generator.bit_generator.state)
        else:
            states.append(generator.get_state() if hasattr(generator, "get_state") else generator.getstate())
    return json.dumps(states, default=lambda array: array.tolist())
