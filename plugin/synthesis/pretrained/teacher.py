"""A teacher is a linear classifier that is trained on noisy votes. What it says of public images costs no budget."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from lightning_wgt.console import progress
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import CONSTANT_PART, ErrorVotes, GuidedVotes, LogDistances

DISTANCE_SHARE = 0.002
"""Of the budget's μ², for each of the three distances that `find_centre` asks for."""
_MOMENTUM, _RATE, _LARGEST_RATE = 0.8, 0.28, 20.0
_DAMPED_AXES, _FLOOR_TIMES_SIGNAL, _LOWEST_FLOOR = 64, 15.0, 1e-3


class Centre(NamedTuple):
    view: str
    """A way to turn an image into a vector."""
    point: torch.Tensor
    """The mean of all private images in that view."""
    radius: float
    """Their typical distance from it."""


class Teacher(NamedTuple):
    query: ErrorVotes
    """With the trained head."""

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """For equally large classes. `rows` are images in the teacher's view."""
        return self.query.inputs(rows - self.query.candidates[0]).float() @ self.query.head.T

    def undamped_head(self, examples: torch.Tensor) -> torch.Tensor:
        """A head for plain directions from the centre, which gives about the same logits for rows like `examples`."""
        head, damping = self.query.head, self.query.damping
        if damping is None:
            return head
        directions, weights = normalize(examples - self.query.candidates[0]), head[:, :-1]
        length = (directions - directions @ damping @ damping.T).norm(dim=1).mean().clamp_min(1e-6)
        return torch.cat([(weights - weights @ damping @ damping.T) / length, head[:, -1:]], dim=1)


def find_centre(queries: NoisyQueries, view: str, sizes: torch.Tensor, start: torch.Tensor, share: float) -> Centre:
    """From the mean of the public rows `start`. Each step is clipped at the distance before it."""
    centre, total, classes = start.mean(dim=0), sizes.sum()[None], len(sizes)

    def distance(step: int, guess: float) -> float:
        query = LogDistances(view, [centre[None]] * classes, True, guess)
        return estimates.distances(queries, f"{view}: distance {step}", DISTANCE_SHARE, query, total)[0]

    radius = distance(0, max(float(centre.norm()), 1.0) / 2)
    for step, part in ((1, 0.35), (2, 0.65)):
        query = GuidedVotes(view, [centre[None]] * classes, True, [radius] * classes)
        (found,) = estimates.mean_offsets(queries, f"{view}: centre {step}", share * part, query, total)
        # Where the noise is longer than the clip, a whole step would lead further away.
        centre = centre + found.offsets[0] / (1 + len(centre) * float(found.variances) / radius**2 / step)
        radius = distance(step, radius * 0.7)
    return Centre(view, centre, radius)


def train_teacher(
    queries: NoisyQueries,
    centre: Centre,
    sizes: torch.Tensor,
    share: float,
    rounds: int,
    examples: torch.Tensor | None = None,
) -> Teacher:
    """Gradient descent with momentum. Public `examples` that are like the private images whiten its input for free."""
    event, total = queries.event(share / rounds), float(sizes.sum())
    # At this rate the noise of all rounds together moves a logit by about 1, whatever the budget.
    rate = min(_RATE * total / queries.noise_std(event) / math.sqrt(rounds), _LARGEST_RATE) / total
    head = torch.zeros(len(sizes), len(centre.point) + 1)
    signal = total * queries.mu / math.sqrt(queries.variance)
    damping = None if examples is None else _damping(normalize(examples - centre.point), signal)
    query = ErrorVotes(centre.view, [centre.point[None]] * len(sizes), True, head, damping)
    velocity, late = torch.zeros_like(head), []
    for number in progress(range(1, rounds + 1), "Private Evolution"):
        # With the classes' shares added to the logits, the head learns as if the classes were equally large.
        with_shares = head.clone()
        with_shares[:, -1] += (sizes / total).log() / CONSTANT_PART
        (votes,) = queries.ask(f"{centre.view}: round {number}", replace(query, head=with_shares), event)
        velocity = _MOMENTUM * velocity + votes
        head = head + rate * velocity / 2
        late += [head] * (number > 3 * rounds // 4)
    return Teacher(replace(query, head=torch.stack(late).mean(dim=0)))


def _damping(directions: torch.Tensor, signal: float) -> torch.Tensor:
    """Shrinks the axes along which images vary most, so that those leave more of the clip to the weak ones.

    Weak axes carry mostly noise, so the variance down to which it whitens falls as the signal grows.
    """
    _, values, axes = torch.linalg.svd(directions.double(), full_matrices=False)
    variances, floor = values[:_DAMPED_AXES] ** 2 / len(directions), max(_FLOOR_TIMES_SIGNAL / signal, _LOWEST_FLOOR)
    return (axes[:_DAMPED_AXES].T * (1 - (floor / (variances + floor)).sqrt()).sqrt()).float()
