"""Secret seeds for the generators that users' code draws from."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from support import seed_global_generators

from lightning_wgt.privacy.secret_seeds import generators_in, reseed, secretly_seeded


def with_own_generators():
    flip = SimpleNamespace(new=np.random.default_rng(0), old=np.random.RandomState(0))
    return SimpleNamespace(transforms=[flip], torch=torch.Generator().manual_seed(0), python=random.Random(0))


def draws(owner):
    (flip,) = owner.transforms
    of_torch = [float(torch.rand((), generator=generator)) for generator in (None, owner.torch)]
    return of_torch + [source.random() for source in (np.random, random, flip.new, flip.old, owner.python)]


def test_every_generator_follows_the_key_and_is_put_back():
    def around(key):
        seed_global_generators(0)
        owner = with_own_generators()
        with secretly_seeded(key, generators_in(owner)):
            inside = draws(owner)
        return inside, draws(owner)

    seed_global_generators(0)
    untouched = draws(with_own_generators())
    (first, after), (second, _) = around(2**255), around(2**255 + 2**200)
    assert len({*first, *second}) == 14
    assert after == untouched
    assert around(2**255)[0] == first


IN_THE_MODULE = np.random.default_rng(0)


def test_generators_in_a_class_and_in_its_module_are_found():
    class Flipping:
        shared = random.Random(0)

        def __call__(self):
            return IN_THE_MODULE.random()

    assert set(generators_in(SimpleNamespace(transforms=[Flipping()]))) >= {Flipping.shared, IN_THE_MODULE}


def test_torch_s_generator_gets_more_than_the_32_bits_that_a_seed_gives_it():
    reseed(7)
    keyed = torch.rand(10_000)
    torch.manual_seed(torch.initial_seed())
    assert not torch.equal(keyed[:4], torch.rand(4))
    assert abs(float(keyed.mean()) - 0.5) < 0.01
    assert abs(float(keyed.var()) - 1 / 12) < 0.005
