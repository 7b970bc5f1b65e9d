"""Gradient inversion: finding images whose gradient matches a transcript."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_wgt.audit.transcript import Named, Transcript
from lightning_wgt.audit.work import Work
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.patches import patched
from lightning_wgt.tasks import CLASSIFICATION, Task

_ITERATIONS = 400
_DLG_STARTS, _DLG_ROUNDS = 8, 300
_CALLS_OF_LBFGS = 130
"""L-BFGS goes through its history for each evaluation, which takes about as long as this many operations."""


@dataclass(frozen=True)
class Attacker:
    """What an attacker knows without the transcript: the architecture, the kind of loss, and the format."""

    network: nn.Module
    """A disposable copy. The attack overwrites its parameters."""
    image_shape: Sequence[int]
    value_range: tuple[float, float]
    images: int
    seconds: float
    """Of `Work`."""
    task: Task = CLASSIFICATION


@dataclass(frozen=True)
class Reconstruction:
    images: torch.Tensor
    labels: torch.Tensor
    match: float
    """The cosine between the gradient of these images and the transcript's."""


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """The attacks differentiate a gradient, which torch's fused attention and hard sigmoid do not allow."""

    def hardsigmoid(values: torch.Tensor, inplace: bool = False) -> torch.Tensor:
        return (values / 6 + 0.5).clamp(0, 1)

    with sdpa_kernel(SDPBackend.MATH), patched(nn.functional, "functional.hardsigmoid", hardsigmoid):
        yield


class _SearchEndedError(Exception):
    """The work is used up, or the loss is no longer finite."""


class _Search:
    """Dummy images and labels, and the best that they have been so far."""

    def __init__(self, attacker: Attacker, transcript: Transcript) -> None:
        self.attacker = attacker
        own = dict(attacker.network.named_parameters())
        with torch.no_grad():
            for name, values in transcript.parameters.items():
                own[name].copy_(values)
        self._names = [name for name in own if name in transcript.gradient]
        self._parameters = [own[name].requires_grad_() for name in self._names]
        self.like = self._parameters[0].detach()
        self.target = self.flatten(transcript.gradient)
        self.work = Work(attacker.seconds, attacker.network)
        self._best: tuple[float, torch.Tensor, torch.Tensor] | None = None

    def flatten(self, named: Named) -> torch.Tensor:
        return torch.cat([named[name].flatten() for name in self._names]).to(self.like)

    def gradient(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with self.work.doing("gradient"):
            loss = self.attacker.task.loss(self.attacker.network(images), labels)
            parts = torch.autograd.grad(loss, self._parameters, create_graph=True, materialize_grads=True)
            return torch.cat([part.flatten() for part in parts])

    def descend(
        self, loss: torch.Tensor, variables: list[torch.Tensor], images: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        with self.work.doing("slopes"):
            slopes = torch.autograd.grad(loss, variables, materialize_grads=True)
        for variable, slope in zip(variables, slopes, strict=True):
            variable.grad = slope.nan_to_num().contiguous()
        if self._best is None or float(loss.detach()) < self.lowest_loss:
            self._best = (float(loss.detach().nan_to_num(math.inf)), images.detach().clone(), labels.detach().clone())
        if self.work.share_used > 1 or not loss.isfinite():
            raise _SearchEndedError
        return loss

    def for_lbfgs(self, closure: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        def counted() -> torch.Tensor:
            self.work.add_calls(_CALLS_OF_LBFGS)
            return closure()

        return counted

    @property
    def lowest_loss(self) -> float:
        return math.inf if self._best is None else self._best[0]

    def noise(self) -> torch.Tensor:
        return torch.randn(self.attacker.images, *self.attacker.image_shape).to(self.like).requires_grad_()

    def best_of_several(self, attempt: Callable[[], None]) -> Reconstruction:
        """A search from noise often goes astray, so it starts anew until it matches."""
        for _ in range(_DLG_STARTS):
            with contextlib.suppress(_SearchEndedError):
                attempt()
            if self.work.share_used >= 1 or self.lowest_loss < 1e-7 * self.target.square().sum():
                break
        return self.result()

    def result(self) -> Reconstruction:
        assert self._best is not None
        _, images, labels = self._best
        images = images.nan_to_num().clamp(*self.attacker.value_range)
        match = torch.cosine_similarity(self.gradient(images, labels).detach(), self.target, dim=0, eps=1e-30)
        if labels.is_floating_point():  # They were searched for, as probabilities.
            labels = self.attacker.task.decided(labels)
        return Reconstruction(images.float().cpu(), labels.cpu(), float(match.nan_to_num()))


def _by_lbfgs(
    search: _Search, variables: list[torch.Tensor], closure: Callable[[], torch.Tensor], iterations: int
) -> None:
    optimizer = torch.optim.LBFGS(
        variables,
        max_iter=iterations,
        history_size=50,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(search.for_lbfgs(closure))


def dlg(attacker: Attacker, transcript: Transcript) -> Reconstruction:
    """Deep Leakage from Gradients (Zhu, Liu and Han): L-BFGS on the squared distance, from noise.

    The labels are read off the last layer first, after Zhao, Mopuri and Bilen. This is the attack that λ defeats.
    """
    search = _Search(attacker, transcript)

    def distance(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return (search.gradient(images, labels) - search.target).square().sum()

    def attempt() -> None:
        images = search.noise()
        labels = _recover_labels(search, transcript, images, distance)
        _by_lbfgs(
            search,
            [images],
            lambda: search.descend(distance(images, labels), [images], images, labels),
            2 * _ITERATIONS,
        )

    return search.best_of_several(attempt)


def soft_dlg(attacker: Attacker, transcript: Transcript) -> Reconstruction:
    """DLG as first published, with unit steps and soft labels that are searched for too. Those can absorb λ."""
    search = _Search(attacker, transcript)

    def attempt() -> None:
        images = search.noise()
        with torch.no_grad():
            logits = torch.randn_like(attacker.network(images)).requires_grad_()

        def closure() -> torch.Tensor:
            labels = attacker.task.probabilities(logits)
            loss = (search.gradient(images, labels) - search.target).square().sum()
            return search.descend(loss, [images, logits], images, labels)

        optimizer, earlier = torch.optim.LBFGS([images, logits]), math.inf
        for _ in range(_DLG_ROUNDS):
            loss = float(optimizer.step(search.for_lbfgs(closure)).detach())
            if loss == earlier:
                return
            earlier = loss

    return search.best_of_several(attempt)


def scale_free(attacker: Attacker, transcript: Transcript) -> Reconstruction:
    """Match the gradient's direction alone (after Geiping et al.), so that a secret λ hides nothing.

    With secret mixing weights, any direction in the transcript's span counts as a match.
    """
    search = _Search(attacker, transcript)
    low, high = attacker.value_range
    vectors = torch.stack([search.flatten(term) for term in transcript.span] or [search.target])
    unit_vectors = nn.functional.normalize(vectors.cpu().double(), dim=1, eps=1e-300)
    directions, strengths, _ = torch.linalg.svd(unit_vectors.T, full_matrices=False)
    basis = directions[:, strengths > 1e-6].to(search.like)

    def mismatch(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        direction = nn.functional.normalize(search.gradient(images, labels), dim=0, eps=1e-30)
        if basis.shape[1] == 1:  # The sign is known too.
            return (direction - nn.functional.normalize(search.target, dim=0, eps=1e-30)).square().sum()
        return (direction - basis @ (direction @ basis)).square().sum()

    grey = 0.4 + 0.2 * torch.rand(attacker.images, *attacker.image_shape)
    images = (low + (high - low) * grey).to(search.like).requires_grad_()
    labels = _recover_labels(search, transcript, images, mismatch)

    def objective(prior: float) -> torch.Tensor:
        roughness = (images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean()).nan_to_num() / (high - low)
        error = mismatch(images, labels)
        # Beside a logarithm, the smoothness prior leads while the match is poor, and vanishes once it is exact.
        return search.descend((error + 1e-12).log() + prior * roughness, [images], images, labels)

    with contextlib.suppress(_SearchEndedError):
        adam = torch.optim.Adam([images], betas=(0.9, 0.99))
        for iteration in range(_ITERATIONS):
            done = max(iteration / _ITERATIONS, search.work.share_used / 0.7)
            if done >= 1:
                break
            adam.param_groups[0]["lr"] = 0.1 * (high - low) * (1 + math.cos(math.pi * done)) / 2
            objective(1.0)
            adam.step()
            images.data.clamp_(low, high)
        _by_lbfgs(search, [images], lambda: objective(1.0), _ITERATIONS)
    return search.result()


def _recover_labels(
    search: _Search,
    transcript: Transcript,
    images: torch.Tensor,
    mismatch: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The last layer's bias has the gradient (mean prediction − share of each label), up to the unknown scale."""
    network, task = search.attacker.network, search.attacker.task
    with torch.no_grad():
        predicted = task.probabilities(network(images)).mean(dim=0).cpu().double()
    last = [
        values for values in transcript.gradient.values() if values.ndim <= 2 and values.shape[:1] == predicted.shape
    ]
    if task.one_class_each and (not last or (transcript.span and len(images) == 1)):
        alone = [torch.full((len(images),), label, device=images.device) for label in range(len(predicted))]
        return min(alone, key=lambda labels: float(mismatch(images, labels).detach()))
    slope = _bias_slope(network, last[-1]) if last else torch.zeros_like(predicted)
    return task.labels_from_slope(slope, predicted, len(images)).to(images.device)


def _bias_slope(network: nn.Module, gradient: torch.Tensor) -> torch.Tensor:
    """Of a layer without a bias, the rows' sums stand in for it. A `LinearHead` keeps its bias in the last column."""
    rows = gradient.cpu().double().reshape(len(gradient), -1)
    return rows[:, -1] if any(isinstance(layer, LinearHead) for layer in network.modules()) else rows.sum(dim=1)


ATTACKS = {"dlg": dlg, "soft_dlg": soft_dlg, "scale_free": scale_free}
TITLES = {"dlg": "DLG", "soft_dlg": "DLG with soft labels", "scale_free": "Scale-free"}
SHARES_OF_WORK = {"dlg": 0.25, "soft_dlg": 0.25, "scale_free": 0.5}
