"""What privacy costs a study on public images that stand in for its own. The forecast's curves are measured so too.

It trains the head of `compare --pretrained`, with its recipes, on features that are computed once.
"""

import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_wgt.comparison.recipes import has_a_short_end, pretrained_recipe
from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, class_sizes, independent
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.splits import Splits
from lightning_wgt.devices import usable_device
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.dpsgd.head_statistics import set_exact_statistics
from lightning_wgt.errors import UsageError
from lightning_wgt.forecast.curves import Study
from lightning_wgt.models.classifier import Classifier
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.privacy.accounting import gaussian_epsilon, gaussian_mu
from lightning_wgt.privacy.events import Budget
from lightning_wgt.tasks import CLASSIFICATION

_MOST_IMAGES, _MOST_TEST_IMAGES, _RUNS = 3000, 1000, 3


class Embedded(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor


def rehearse(source: str, reading: ReadOptions, study: Study) -> dict[str, Any]:
    """A stand-in that is too small gets a larger budget, which leaves the noise as strong beside its signal."""
    splits = Splits.read(source, reading, 0.0, 0.2)
    splits.train.task.require_among([CLASSIFICATION], "--like")
    train, generator = splits.train.subset(independent(splits.train)), np.random.default_rng()
    sizes = class_sizes(train) * (class_sizes(splits.test) > 0)
    if np.count_nonzero(sizes) < study.classes:
        raise UsageError(
            f"{source} has fewer than {study.classes} classes with training and test images. Lower --classes."
        )
    classes = np.argsort(-sizes, kind="stable")[: study.classes].tolist()
    most = min(study.patients, _MOST_IMAGES, int((sizes[classes] / study.shares).min()))
    if most < 8 * study.classes:
        raise UsageError(f"{source} has too few images of its classes to stand in for this study. Choose a larger one.")
    tested = generator.permutation(np.flatnonzero(np.isin(splits.test.labels, classes)))[:_MOST_TEST_IMAGES]
    parts = train.subset(drawn(train.labels, classes, study.shares, most, generator)), splits.test.subset(tested)
    own, test = (renumbered(embedded(images), classes) for images in parts)
    budget = Budget(gaussian_epsilon(study.mu * study.patients / most, study.budget.delta), study.budget.delta)
    return {
        "source": source,
        "images": most,
        "classes": [train.classes[number] for number in classes],
        "without_privacy": (exact := balanced_accuracy(own, test, None)),
        "with_privacy": (found := [balanced_accuracy(own, test, budget) for _ in progress(range(_RUNS), "Rehearsing")]),
        "accuracy_lost": exact - fmean(found),
    }


def drawn(labels: Any, classes: Sequence[int], shares: Any, count: int, generator: np.random.Generator) -> Any:
    """The indices of about `count` records, with these `shares` of these `classes`."""
    each = zip(classes, np.maximum(np.rint(count * shares), 1).astype(int), strict=True)
    return np.concatenate([generator.permutation(np.flatnonzero(labels == own))[:size] for own, size in each])


def renumbered(records: Embedded, classes: Sequence[int]) -> Embedded:
    """Those of these classes, which become 0, 1 and so on."""
    rows, labels = (records.labels[:, None] == torch.tensor(classes)).nonzero().T
    return Embedded(records.features[rows], labels)


@torch.no_grad()
def embedded(images: ImageSet) -> Embedded:
    backbone: Any = Classifier(pretrained=True, num_classes=2, image_shape=images.image_shape).get_submodule(
        "network.backbone"
    )
    backbone.to(device := usable_device("auto"))
    batches = progress(torch.arange(len(images)).split(256), "Embedding images")
    features = torch.cat([backbone(images.take(indices).to(device)).cpu() for indices in batches])
    return Embedded(features, torch.tensor(images.labels))


class _Head(Classifier):
    """Its images are features, with one channel and one row."""

    def _new_network(self, outputs: int, image_shape: Sequence[int], weights: bool | str) -> nn.Module:
        return nn.Sequential(OrderedDict(backbone=nn.Flatten(), head=LinearHead(image_shape[-1], outputs)))


def balanced_accuracy(train: Embedded, test: Embedded, budget: Budget | None) -> float:
    logits = logits_after_training(train, test, budget)
    classes = list(map(str, range(logits.shape[1])))
    return float(CLASSIFICATION.scores(logits, test.labels.numpy(), classes, None)["balanced_accuracy"])


def logits_after_training(train: Embedded, test: Embedded, budget: Budget | None, **options: Any) -> torch.Tensor:
    """Those of `test`. `options` are for `DPSGD`."""
    size, classes = len(train.labels), list(map(str, range(int(test.labels.max()) + 1)))
    rows, mu = train.features[:, None, None], gaussian_mu(budget) if budget else None
    recipe = pretrained_recipe("dpsgd", size, mu, 1.0)
    schedule = recipe.schedule(size, 1, private=False)
    model = _Head(num_classes=len(classes), image_shape=rows.shape[1:], optimizer=recipe.optimizer, lr=recipe.lr)
    if budget is None:
        set_exact_statistics(model, lambda: [rows], train.labels)
    loader = DataLoader(
        ImageSet(rows.numpy(), train.labels.numpy(), classes),
        schedule.batch_size,
        shuffle=True,
        drop_last=has_a_short_end(size, schedule.batch_size),
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        private: Any = [DPSGD(budget.epsilon, budget.delta, recipe.max_grad_norm, **options)] if budget else []
        quiet: Any = {f"enable_{name}": False for name in ("checkpointing", "model_summary", "progress_bar")}
        quiet |= {"accelerator": "cpu", "devices": 1, "logger": False, "default_root_dir": folder}
        L.Trainer(max_epochs=schedule.epochs, callbacks=private, **quiet).fit(model, loader)
    with torch.no_grad():
        logits: torch.Tensor = model.eval()(test.features[:, None, None])
    return logits
