"""An empirical lower bound on ε from one run with many canaries (Steinke, Nasr and Jagielski 2023).

Each canary is put in or left out by a coin. If the run is (ε, δ)-private, no ranking of the canaries can guess many
coins much better than with the chance e^ε / (1 + e^ε).
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special, stats
from torch.utils.data import DataLoader, Dataset

from lightning_wgt.data.images import ImageSet
from lightning_wgt.devices import usable_device
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.errors import Notice, UsageError
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis.classes import evolving_classes
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.queries import (
    FINDINGS,
    ErrorVotes,
    GuidedVotes,
    Query,
    SecondMoments,
    SlopeVotes,
    TargetVotes,
    Votes,
)
from lightning_wgt.tasks import REGRESSION

Run = Callable[[NDArray[np.bool_]], NDArray[np.floating]]
"""Runs the mechanism with the marked canaries, and scores all of them from its output alone. Higher means in."""

_SHARES_GUESSED = (0.02, 0.1, 0.4, 1.0)
_LARGEST_BOUND = 20.0
CANARIES = 4096
_TIMES_THE_CLIP_NORM = 20.0
_ROUNDS, _STEPS, _EPOCHS = 4, 4, 4
_SIDE = 64
_OFFSET = 0.25 / _SIDE
Included = NDArray[np.bool_]


def lower_bound(run: Run, canaries: int, delta: float, confidence: float, coins: np.random.Generator) -> float:
    """With the chance `confidence`, the true ε at `delta` is at least this."""
    included = coins.random(canaries) < 0.5
    ranked = included[np.argsort(run(included), kind="stable")]
    bounds = []
    for share in _SHARES_GUESSED:
        each = max(int(share * canaries / 2), 1)
        right = int(ranked[-each:].sum() + (~ranked[:each]).sum())
        # Several numbers of guesses are tried, so each gets a part of the risk.
        bounds.append(bound_from_guesses(right, 2 * each, canaries, delta, (1 - confidence) / len(_SHARES_GUESSED)))
    return max(bounds)


def highest_bound(canaries: int, delta: float, confidence: float) -> float:
    """What a run without any noise would get. A claim above it cannot be refuted."""
    return lower_bound(lambda included: included * 1.0, canaries, delta, confidence, np.random.default_rng(0))


def bound_from_guesses(right: int, guesses: int, canaries: int, delta: float, risk: float) -> float:
    """The largest ε under which `right` or more right guesses have a chance of at most `risk`."""

    def excess_chance(epsilon: float) -> float:
        chance, below = special.expit(epsilon), np.arange(1, right + 1)
        tail = stats.binom.sf(right - 1, guesses, chance)
        steepest = (stats.binom.pmf(right - below, guesses, chance).cumsum() / below).max(initial=0.0)
        return float(tail + 2 * canaries * delta * steepest - risk)

    if excess_chance(0.0) >= 0:
        return 0.0
    return float(optimize.brentq(excess_chance, 0.0, _LARGEST_BOUND, xtol=1e-4))


def _votes(
    ask: Callable[[list[torch.Tensor]], Query],
    score: Callable[[torch.Tensor], torch.Tensor],
    budget: Budget,
    seed: int | None,
    included: Included,
) -> NDArray[np.floating]:
    """Each canary is an image of two pixels, just beside a candidate of its own."""
    candidates = torch.cartesian_prod(*[torch.arange(_SIDE) / _SIDE] * 2)
    pixels = (candidates + torch.tensor([_OFFSET, 0.0]))[torch.from_numpy(included)]
    images = ImageSet(pixels.view(-1, 1, 1, 2).numpy(), np.zeros(len(pixels)), ["canaries"])
    return score(_summed_answers(images, ask([candidates]), budget, seed)).numpy()


def _error_votes(
    damping: torch.Tensor | None, budget: Budget, seed: int | None, included: Included
) -> NDArray[np.floating]:
    """Each canary lies along an axis of its own, and the head gets it wholly wrong."""
    pixels = np.eye(CANARIES, dtype=np.uint8)[included].reshape(-1, 1, _SIDE, _SIDE)
    head = torch.zeros(2, CANARIES + 1)
    head[1] = _TIMES_THE_CLIP_NORM
    query = ErrorVotes("", [torch.zeros(1, CANARIES)] * 2, True, head, damping)
    sums = _summed_answers(ImageSet(pixels, np.zeros(len(pixels)), ["canaries", "others"]), query, budget, seed)
    return (sums[0] - sums[1])[:-1].numpy()


def _findings(budget: Budget, seed: int | None, included: Included) -> NDArray[np.floating]:
    """Each canary is a multi-label image, and the only one with its pair of findings."""
    first, second = torch.cartesian_prod(torch.arange(_SIDE), _SIDE + torch.arange(_SIDE)).T
    labels = (torch.eye(2 * _SIDE)[first] + torch.eye(2 * _SIDE)[second]).numpy()[included]
    images = ImageSet(np.zeros((len(labels), 1, 1, 1), np.uint8), labels, list(map(str, range(2 * _SIDE))))
    classes = len(evolving_classes(images))
    query = GuidedVotes(FINDINGS, list(torch.eye(classes)[:, None]), False, [1 / _TIMES_THE_CLIP_NORM] * classes)
    pairs = _summed_answers(images, query, budget, seed)[:, 2:]
    return (pairs[first, second] + pairs[second, first]).numpy()


def _slopes(budget: Budget, seed: int | None, included: Included) -> NDArray[np.floating]:
    """Each canary lies along an axis of its own, and the head puts its number far too low."""
    pixels = _TIMES_THE_CLIP_NORM * np.eye(CANARIES, dtype=np.float32)[included].reshape(-1, 1, _SIDE, _SIDE)
    images = ImageSet(pixels, np.ones(len(pixels)), ["value"], task=REGRESSION)
    clips, head = [1 / _TIMES_THE_CLIP_NORM], torch.zeros(1, 2 * CANARIES + 1)
    query = SlopeVotes("", [torch.zeros(1, CANARIES + 1)], True, clips, head=head)
    return _summed_answers(images, query, budget, seed)[0, 2:-1].numpy()


def _targets(budget: Budget, seed: int | None, included: Included) -> NDArray[np.floating]:
    """Each canary's number has a bin of its own."""
    numbers = torch.arange(float(CANARIES))
    images = ImageSet(
        np.zeros((included.sum(), 1, 1, 1), np.uint8), numbers.numpy()[included], ["value"], task=REGRESSION
    )
    query = TargetVotes("nothing", [numbers[:, None]], True, edges=numbers[None, 1:] - 0.5)
    return _summed_answers(images, query, budget, seed).numpy()


def _summed_answers(images: ImageSet, query: Query, budget: Budget, seed: int | None) -> torch.Tensor:
    ledger, device = Ledger(budget, secure=seed is None), usable_device("auto")
    voters = Voters(images, lambda _: torch.nn.Flatten(), ledger, NoiseSource(seed), device=device)
    queries = NoisyQueries(voters.answer, budget, "gaussian", len(evolving_classes(images)))
    answers = [queries.ask(f"round {number}", query, queries.event(1 / _ROUNDS)) for number in range(_ROUNDS)]
    return torch.stack(list(map(torch.cat, answers))).sum(dim=0)


class _OneWeightEach(Dataset[torch.Tensor]):
    def __init__(self, included: Included, copies: int) -> None:
        self.canary_of = np.tile(np.flatnonzero(included), copies)

    def __len__(self) -> int:
        return len(self.canary_of)

    def __getitem__(self, index: int) -> torch.Tensor:
        record = torch.zeros(CANARIES)
        record[self.canary_of[index]] = 1.0
        return record


class _Weights(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(CANARIES, 1, bias=False)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return -_TIMES_THE_CLIP_NORM * self.layer(batch).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1.0)


def _dpsgd(images_of_a_patient: int, budget: Budget, seed: int | None, included: Included) -> NDArray[np.floating]:
    """A canary is one image, or a patient whose images all pull the same way."""
    module, records = _Weights(), _OneWeightEach(included, images_of_a_patient)
    groups = records.canary_of.tolist() if images_of_a_patient > 1 else None
    start = module.layer.weight.detach().clone()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        warnings.filterwarnings("ignore", ".*barebones")
        private = DPSGD(budget.epsilon, budget.delta, groups=groups, ledger_dir=folder, insecure_seed=seed)
        trainer = L.Trainer(devices=1, max_epochs=_EPOCHS, callbacks=[private], barebones=True)
        trainer.fit(module, DataLoader(records, CANARIES // 2 // _STEPS))
    return (module.layer.weight.detach() - start)[0].numpy()


MECHANISMS: dict[str, Callable[..., Any]] = {
    "count votes": partial(_votes, lambda candidates: Votes("", candidates, False), torch.clone),
    "guided votes": partial(
        _votes,
        lambda candidates: GuidedVotes("", candidates, False, [_OFFSET / _TIMES_THE_CLIP_NORM]),
        lambda sums: sums[:, 2] + sums[:, 0] / 4,
    ),
    "second moments": partial(
        _votes,
        lambda candidates: SecondMoments("", candidates, False, [torch.eye(2) * _TIMES_THE_CLIP_NORM / _OFFSET]),
        lambda sums: sums[:, 0, 0],
    ),
    "error votes": partial(_error_votes, None),
    "whitened errors": partial(_error_votes, torch.full((CANARIES, 1), 1 / _SIDE)),
    "findings": _findings,
    "slope votes": _slopes,
    "target votes": _targets,
    "DP-SGD": partial(_dpsgd, 1),
    "DP-SGD, patients": partial(_dpsgd, 6),
}


def bound_for(mechanism: str, budget: Budget, confidence: float, insecure_seed: int | None = None) -> float:
    coins = np.random.default_rng(None if insecure_seed is None else [insecure_seed, 1])
    return lower_bound(partial(MECHANISMS[mechanism], budget, insecure_seed), CANARIES, budget.delta, confidence, coins)


def require_testable(budget: Budget, confidence: float) -> None:
    if budget.epsilon > (testable := 0.5 * highest_bound(CANARIES, budget.delta, confidence)):
        raise UsageError(
            f"At this δ and confidence, the canaries could hardly refute an ε above {testable:.1f}, so the audit would "
            "say nothing. Lower --epsilon or --delta: the same code runs at every budget."
        )
