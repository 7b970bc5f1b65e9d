"""Attacking one recorded step, and scoring the attacks beside their controls."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torchmetrics.functional.image import structural_similarity_index_measure

from lightning_wgt.audit.inversion import ATTACKS, SHARES_OF_WORK, Attacker, Reconstruction, twice_differentiable
from lightning_wgt.audit.membership import Labelled
from lightning_wgt.audit.transcript import Named, Transcript
from lightning_wgt.audit.verdicts import decibels_of_success
from lightning_wgt.console import progress
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import Task, task_of

_PICTURED = 8
_HIGHEST_PSNR = 100.0


@dataclass
class RecordedStep:
    """The attacks get the transcripts and the images' shape and range. The other fields are the truth, for scoring."""

    step: int
    images: torch.Tensor
    labels: torch.Tensor
    parameters: Named
    transcripts: list[Transcript] = field(default_factory=list)
    decay: float | None = None

    @property
    def task(self) -> Task:
        return task_of(self.labels)


@dataclass
class Controls:
    """Images that cannot have leaked. What an attack scores against them is the level of chance."""

    held_out: Labelled | None
    """Real images that training never saw, in the form that the network takes."""
    private_and_held_out: list[Callable[[], Iterable[torch.Tensor]]] | None
    """If the batch is synthetic: equally many real images that did and did not go into the release."""


def audit_step(
    recorded: RecordedStep, network: nn.Module, controls: Controls, seconds: float, max_images: int
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Returns each adversary's scores, and for the first adversary each attack's picture.

    Its rows are the originals, the reconstructions, and the held-out images that are nearest to those.
    """
    truth = recorded.images.float()
    low, high = min(0.0, float(truth.min())), max(1.0, float(truth.max()))
    results: dict[str, Any] = {}
    pictures: dict[str, torch.Tensor] = {}
    jobs = [(transcript, name) for transcript in recorded.transcripts for name in ATTACKS]
    for transcript, name in progress(jobs, "Gradient inversion"):
        allowed = seconds * SHARES_OF_WORK[name] / len(recorded.transcripts)
        attacker = Attacker(
            network, truth.shape[1:], (low, high), min(transcript.batch_size, max_images), allowed, recorded.task
        )
        with seeded(0), torch.enable_grad(), twice_differentiable():
            found = ATTACKS[name](attacker, transcript)
        scores, rows = _score(found, recorded, controls, low, high)
        if transcript.adversary not in results:
            results[transcript.adversary] = _about(transcript, recorded, attacker)
        results[transcript.adversary][name] = scores
        pictures.setdefault(name, rows)
    first, *others = results.values()
    return first | {"other_adversaries": others}, pictures


def _about(transcript: Transcript, recorded: RecordedStep, attacker: Attacker) -> dict[str, Any]:
    def norm(tensors: list[torch.Tensor]) -> float:
        return math.hypot(*(float(tensor.cpu().double().norm()) for tensor in tensors))

    true = recorded.parameters
    error = norm([values - true[name] for name, values in transcript.parameters.items()]) / norm(list(true.values()))
    return {
        "adversary": transcript.adversary,
        "step": recorded.step,
        "lambda": recorded.decay,
        "batch_size": transcript.batch_size,
        "reconstructed": attacker.images,
        "parameter_error": error,
        "gradient_cosine": _gradient_cosine(transcript, recorded, attacker.network),
    }


def _gradient_cosine(transcript: Transcript, recorded: RecordedStep, network: nn.Module) -> float:
    """The cosine between the batch's true gradient and the adversary's estimate, or the nearest in its span."""
    like, names = next(network.parameters()), list(transcript.gradient)
    true = {name: p.to(like.device).clone().requires_grad_(name in names) for name, p in recorded.parameters.items()}
    with seeded(0), torch.enable_grad():
        for images, labels in zip(recorded.images.split(64), recorded.labels.split(64), strict=True):
            logits = torch.func.functional_call(network, true, images.to(like))
            (len(labels) * recorded.task.loss(logits, labels.to(like.device))).backward()
    slopes = {name: torch.zeros_like(values) if values.grad is None else values.grad for name, values in true.items()}

    def joined(named: Named) -> torch.Tensor:
        return torch.cat([named[name].flatten().cpu().double() for name in names])

    gradient, estimate = joined(slopes).nan_to_num(), joined(transcript.gradient)
    if transcript.span:
        span = torch.stack([joined(term) for term in transcript.span], dim=1)
        estimate = span @ torch.linalg.lstsq(span, gradient[:, None], driver="gelsd").solution[:, 0]
    return float(torch.cosine_similarity(gradient, estimate, dim=0, eps=1e-300).nan_to_num())


def _score(
    found: Reconstruction, recorded: RecordedStep, controls: Controls, low: float, high: float
) -> tuple[dict[str, Any], torch.Tensor]:
    def unit(images: torch.Tensor) -> torch.Tensor:
        return (images.float() - low) / (high - low)

    rows, columns = pair_up(found.images, recorded.images.float())
    guesses, originals = unit(found.images[rows]), unit(recorded.images[columns])
    scores = similarity(guesses, originals)
    others = None
    scores |= dict.fromkeys(("held_out_psnr", "held_out_worst_psnr", "batch_psnr"))
    if controls.private_and_held_out is not None:
        private, held_out = (nearest(guesses, map(unit, batches())) for batches in controls.private_and_held_out)
        scores = similarity(guesses, private) | {"batch_psnr": scores["psnr"]}
        scores, originals, others = scores | _as_control(psnr(guesses, held_out)), private, held_out
    elif controls.held_out is not None:
        images, labels = controls.held_out
        others = nearest(guesses, [unit(images)])
        scores |= _as_control(_against_stand_ins(unit(found.images), unit(images), labels, recorded.labels))
    # Without a transcript, the guess with the least squared error is the mean image.
    mean_image = (
        torch.full_like(originals, 0.5) if controls.held_out is None else unit(controls.held_out[0]).mean(dim=0)
    )
    scores["guess_psnr"] = float(psnr(mean_image.expand_as(originals), originals).mean())
    scores |= {"label_accuracy": label_accuracy(found.labels, recorded.labels), "match": found.match}
    decibels = psnr(guesses, originals)
    scores["rebuilt"] = int((decibels > (decibels_of_success(scores) or math.inf)).sum())
    scores["scored"], worst = len(guesses), decibels.argsort(descending=True)[:_PICTURED]
    return scores, torch.stack([own[worst] for own in (originals, guesses, others) if own is not None])


def _as_control(decibels: torch.Tensor) -> dict[str, float]:
    return {"held_out_psnr": float(decibels.mean()), "held_out_worst_psnr": float(decibels.max())}


def _against_stand_ins(
    guesses: torch.Tensor, images: torch.Tensor, labels: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """The scores against held-out batches with the attacked batch's labels."""
    generator = torch.Generator().manual_seed(0)
    is_same = wanted[:, None] == labels
    chances = is_same.reshape(len(wanted), len(labels), -1).all(dim=2).float() + 1e-9
    scores = []
    for _ in range(20):
        stand_ins = images[torch.multinomial(chances, 1, generator=generator)[:, 0]]
        rows, columns = pair_up(guesses, stand_ins)
        scores.append(psnr(guesses[rows], stand_ins[columns]))
    return torch.cat(scores)


# The functions from here on measure how close reconstructions are to real images, with pixels in [0, 1].


def psnr(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each pair, in decibels."""
    return (-10 * (first - second).double().square().flatten(1).mean(dim=1).log10()).clamp(max=_HIGHEST_PSNR)


def pair_up(reconstructed: torch.Tensor, originals: torch.Tensor) -> tuple[list[int], list[int]]:
    """An attack does not learn the order of a batch, so take the best one-to-one matching."""
    rows, columns = linear_sum_assignment(torch.cdist(reconstructed.flatten(1), originals.flatten(1)).square().numpy())
    return rows.tolist(), columns.tolist()


def nearest(images: torch.Tensor, batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """For each of `images`, the closest one in `batches`."""
    closest, distances = torch.zeros_like(images), torch.full((len(images),), torch.inf)
    for batch in batches:
        found, index = torch.cdist(images.flatten(1), batch.flatten(1)).min(dim=1)
        closer = found < distances
        closest[closer], distances[closer] = batch[index[closer]], found[closer]
    return closest


def similarity(reconstructed: torch.Tensor, originals: torch.Tensor) -> dict[str, Any]:
    """Mean and worst case over pairs. The worst case is the image that leaks most."""
    decibels = psnr(reconstructed, originals)
    scores = {"psnr": float(decibels.mean()), "worst_psnr": float(decibels.max()), "ssim": None, "worst_ssim": None}
    if min(originals.shape[2:]) >= 11:  # SSIM needs a window of 11 pixels a side.
        ssim = structural_similarity_index_measure(reconstructed, originals, data_range=1.0, reduction="none")
        scores |= {"ssim": float(ssim.mean()), "worst_ssim": float(ssim.max())}  # type: ignore[union-attr]
    return scores


def label_accuracy(guessed: torch.Tensor, true: torch.Tensor) -> float:
    """The overlap of the two multisets of labels. For multi-label images those are their findings."""
    if true.ndim == 2:
        found, present = guessed.mean(dim=0), true.mean(dim=0)
        return float(found.minimum(present).sum() / most) if (most := max(found.sum(), present.sum())) else 1.0
    classes = int(max(guessed.max(), true.max())) + 1
    common = torch.minimum(guessed.bincount(minlength=classes), true.bincount(minlength=classes)).sum()
    return float(common / min(len(guessed), len(true)))
