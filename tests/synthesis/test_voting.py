"""Sensitivities, noise and the mathematics around the votes."""

import math

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from scipy.optimize import linprog, minimize
from scipy.spatial.distance import cdist
from support import assert_noise_level

from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis import queries
from lightning_wgt.synthesis.counts import by_bounded_lipschitz, on_simplex
from lightning_wgt.synthesis.engine import resample
from lightning_wgt.synthesis.nearest import nearest, on_grid
from lightning_wgt.synthesis.private.sums import Sums
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.spaces.basis import Basis


def voters(pixels, labels, groups=None):
    images = ImageSet(pixels.reshape(-1, 1, 1, 6).astype("f4"), labels, "abc", patients=groups)
    return Voters(images, lambda name: lambda batch: batch.flatten(1), Ledger(Budget(1e3, 1e-5)), NoiseSource())


def every_query(count, all_classes=False):
    candidates = [torch.rand(count, 6) for _ in range(3)]
    return [
        queries.Votes("pixels", candidates, all_classes),
        queries.Votes("pixels", candidates, all_classes, top_k=3),
        queries.FamilyVotes("pixels", candidates, all_classes, families=2),
        queries.GuidedVotes("pixels", candidates, all_classes, [0.01, 0.5, 9.0]),
        queries.GuidedVotes("pixels", candidates, all_classes, [0.01, 0.5, 9.0], absolute=True),
        queries.GuidedVotes("pixels", candidates, all_classes, [0.01, 0.5, 9.0], projection=10 * torch.randn(6, 4)),
        queries.LogDistances("pixels", candidates, all_classes, 0.3),
        queries.LogDistances("pixels", candidates, all_classes, 0.3, counted=True),
        queries.SecondMoments(
            "pixels", candidates, all_classes, [scale * torch.randn(6, 4) for scale in (0.1, 1, 100)]
        ),
        queries.SecondMoments("pixels", candidates, all_classes, [torch.randn(6, 4)] * 3, counted=True),
        queries.ErrorVotes("pixels", candidates, all_classes, torch.randn(3, 7)),
        queries.ErrorVotes("pixels", candidates, all_classes, torch.randn(3, 7), 100 * torch.randn(6, 2)),
    ]


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([1.0, 1e4, np.nan]), st.integers(1, 5), st.booleans())
def test_one_image_or_one_patient_moves_no_answer_past_its_sensitivity(seed, scale, images_of_the_patient, all_classes):
    generator = np.random.default_rng(seed)
    count = 20 + images_of_the_patient
    pixels, labels = generator.random((count, 6)), generator.integers(3, size=count)
    pixels[20:] *= scale
    groups = np.minimum(np.arange(count) // 2, 10).astype("u8") if images_of_the_patient > 1 else None
    order = generator.permutation(count)
    smaller = voters(pixels[:20], labels[:20], None if groups is None else groups[:20])
    larger = voters(pixels[order], labels[order], None if groups is None else groups[order])
    for query in every_query(4, all_classes):
        change = larger._exact_sums(query) - smaller._exact_sums(query)
        assert change.norm() <= query.sensitivity(l1=False) + 1e-6
        if isinstance(query, queries.Votes):
            change = larger._exact_sums(query, l1=True) - smaller._exact_sums(query, l1=True)
            assert change.abs().sum() <= query.sensitivity(l1=True) + 1e-6


@pytest.mark.parametrize("columns", [81, 225])
def test_removing_the_first_image_flips_no_other_vote_at_a_tie(columns):
    """All later rows move up by one, where an ordinary matrix product rounds them differently."""
    rows, twins = torch.randn(600, columns), torch.randn(2, columns).repeat_interleave(3, dim=0)[:5]
    head = 1e25 * torch.randn(1, columns + 1).expand(9, -1)
    # These rows lie at right angles to the projection, so that only rounding is left of their product with it.
    flat = torch.cat([rows[:, :40], -rows[:, :40].flip(1), torch.zeros(600, columns - 80)], dim=1)
    weights = 1e25 * torch.randn(40, 3).double()
    projection, origin = torch.cat([weights, weights.flip(0), weights.new_zeros(columns - 80, 3)]), 0 * twins[:1]
    for own, query in [
        (rows, queries.Votes("", [twins], False)),
        (rows, queries.Votes("", [twins], False, top_k=2)),
        (rows, queries.GuidedVotes("", [twins], False, [1.0])),
        (rows, queries.ErrorVotes("", [origin] * 9, True, head)),
        (flat, queries.ErrorVotes("", [origin] * 9, True, torch.randn(9, columns + 1), projection / 1e15)),
        (flat, queries.GuidedVotes("", [origin], False, [1.0], projection=projection)),
        (flat, queries.SecondMoments("", [origin], False, [projection])),
    ]:
        whole, rest = (
            Sums(query, part, torch.zeros(len(part)).long()).weighted(torch.ones(len(part)).double())
            for part in (own, own[1:].clone())
        )
        assert (whole - rest).norm() <= query.sensitivity(l1=False) + 1e-9


@given(st.sampled_from([1, 7, 1000, 70_000]), st.sampled_from([1e-40, 1.0, 1e37]))
def test_products_on_the_grid_are_those_of_exact_arithmetic(columns, scale):
    rows = scale * (1 + torch.rand(2, columns))
    first, second = on_grid(rows)
    torch.testing.assert_close(first, rows[0].double(), rtol=1e-5, atol=0)
    assert float(first @ second) == math.fsum((first * second).tolist()) == float((first * second).cumsum(0)[-1])


def test_the_sensitivities_are_reached():
    outlier = voters(np.full((1, 6), 1e3), [0])
    for query in every_query(4):
        assert float(outlier._exact_sums(query).norm()) == pytest.approx(query.sensitivity(l1=False))


def test_every_answer_has_the_noise_that_its_event_records():
    private = voters(np.random.rand(50, 6), np.arange(50) % 3)
    for number, query in enumerate(every_query(400)):
        if not isinstance(query, queries.FamilyVotes | queries.LogDistances | queries.ErrorVotes):
            noise = private.answer(str(number), query, GaussianEvent(2.0)) - private._exact_sums(query)
            assert_noise_level(noise, 2.0 * (3**0.5 if number == 1 else 1))
    query = every_query(2000)[1]
    assert_noise_level(
        private.answer("laplace", query, LaplaceEvent(2.0)) - private._exact_sums(query), 2.0 * 3 * 2**0.5
    )
    with pytest.raises(ValueError, match="Gaussian"):
        private.answer("guided", every_query(2)[3], LaplaceEvent(2.0))


def test_error_votes_are_the_clipped_gradients_of_cross_entropy():
    pixels, labels, head = torch.rand(30, 6), torch.arange(30) % 3, 5 * torch.randn(3, 7)
    inputs = torch.cat([(15 / 16) ** 0.5 * torch.nn.functional.normalize(pixels - 0.5), torch.full((30, 1), 0.25)], 1)
    gradient = torch.func.grad(lambda weights, x, y: torch.nn.functional.cross_entropy(weights @ x, y))
    each = torch.func.vmap(gradient, (None, 0, 0))(head, inputs, labels).flatten(1) / 0.5
    assert each.norm(dim=1).min() < 1 < each.norm(dim=1).max()
    query = queries.ErrorVotes("pixels", [torch.full((1, 6), 0.5)] * 3, True, head)
    found = voters(pixels.numpy(), labels.numpy())._exact_sums(query).float()
    expected = -(each / each.norm(dim=1, keepdim=True).clamp_min(1)).sum(dim=0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("k", [1, 3])
def test_nearest_agrees_with_scipy_far_from_the_origin(k):
    rows, candidates = 1000 + torch.randn(700, 9), 1000 + torch.randn(5000, 9)
    expected = cdist(rows, candidates).argsort(axis=1)[:, :k]
    assert np.array_equal(np.sort(nearest(rows, candidates, k)), np.sort(expected))


def test_the_basis_is_scipy_s_cosine_transform_and_keeps_lengths():
    images, basis = torch.rand(4, 3, 6, 9), Basis((3, 6, 9), 20)
    np.testing.assert_allclose(
        basis.low(images), dctn(images.numpy(), axes=(1, 2, 3), norm="ortho").reshape(4, -1)[:, basis._low], atol=1e-5
    )
    torch.testing.assert_close(basis(images).norm(dim=1), images.flatten(1).norm(dim=1))
    torch.testing.assert_close(basis.low(basis.images(basis.low(images))), basis.low(images))


def test_the_simplex_projection_is_the_nearest_point():
    counts = 5 * torch.randn(12) + 1
    found = minimize(
        lambda x: ((x - counts.numpy()) ** 2).sum(),
        np.ones(12),
        bounds=[(0, None)] * 12,
        constraints={"type": "eq", "fun": lambda x: x.sum() - 12},
    )
    np.testing.assert_allclose(on_simplex(counts, 12), found.x, atol=1e-2)


def bounded_lipschitz(difference, distances):
    """By the definition: the largest Σ f·difference over 1-Lipschitz f that are bounded by the diameter."""
    unit = np.eye(len(difference))
    rows = (unit[:, None] - unit[None]).reshape(-1, len(difference))
    return -linprog(-difference, A_ub=rows, b_ub=distances.flatten(), bounds=(-distances.max(), distances.max())).fun


def test_the_bounded_lipschitz_projection_beats_other_distributions():
    places, counts = torch.rand(15, 2), 10 + 20 * torch.randn(15)
    distances = ot.dist(places.numpy(), metric="euclidean")
    found = by_bounded_lipschitz(counts, 150, places)
    assert float(found.sum()) == pytest.approx(150)
    best = bounded_lipschitz((found - counts).numpy(), distances)
    rivals = [
        on_simplex(counts, 150),
        *(found.lerp(150 * (3 * torch.randn(15)).softmax(0), 0.1) for _ in range(30)),
    ]
    assert best <= min(bounded_lipschitz((rival - counts).numpy(), distances) for rival in rivals) + 1e-3


@given(st.lists(st.floats(0, 100), min_size=1, max_size=9).filter(lambda weights: sum(weights) > 1), st.integers(1, 50))
def test_resampling_stays_within_one_of_each_share(weights, count):
    weights = torch.tensor(weights, dtype=torch.float64)
    drawn = resample(weights, count).bincount(minlength=len(weights))
    assert ((drawn - count * weights / weights.sum()).abs() < 1 + 1e-9).all()
