"""All that comes before a comparison spends: its runs, its images, and the refusal of what cannot work."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.launch import rehearse_each_arm
from lightning_wgt.comparison.own_module import OwnModule, own_recipe, with_own_trainer
from lightning_wgt.comparison.recipes import (
    DEFAULT_ARMS,
    Recipe,
    pretrained_recipe,
    recipe_for_masks,
    recipe_for_numbers,
    recipes_for,
)
from lightning_wgt.comparison.runs import RESULT, Attempt, Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import (
    count_units,
    with_an_unseen_test_split,
    with_outsiders,
    with_subgroups,
    with_val_in_training,
)
from lightning_wgt.data.datamodule import loaders_of
from lightning_wgt.data.images import ImageSet, made_up_like, sites_of
from lightning_wgt.data.objections import require_fit_for_privacy
from lightning_wgt.data.options import EMBEDDED_DIGITS
from lightning_wgt.data.own_data import OwnData, is_ready_for_a_module
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.data.reading import require_apart
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.logits import weighs_classes
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.publishing.preprocessing import Preprocessing, preprocessing_of
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.datamodule import PEDataModule
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.private.cache import digest_of
from lightning_wgt.synthesis.private.job import require_a_release_is_possible
from lightning_wgt.synthesis.private.pool_overlap import require_public
from lightning_wgt.tasks import REGRESSION

_TEST_FRACTION, _OUTSIDERS = 0.2, 0.1
_FEW_IMAGES = 20_000
_SYNTHETIC_IMAGES_TO_EMBED = 2000


class Comparison(NamedTuple):
    settings: Settings
    runs: list[Run]
    method: Method
    splits: Splits
    listed: ImageSet
    """The training split, with the outsiders that were taken from it."""


def prepare(settings: Settings) -> Comparison:
    """Nothing is written to the output folder."""
    cohort_for_a_run(settings.cohort)
    settings = with_own_trainer(
        replace(settings, model=OwnModule(settings.model)) if settings.has_own_module else settings
    )
    if out_folder.was_cut_short(settings):
        settings = replace(settings, resume=True)
    if settings.outsiders is None:
        settings = replace(settings, outsiders=_stored_share(settings))
    runs = _plan(settings)
    method = settings.evolution.method(settings.networks())
    if settings.starts_from_a_backbone and not method.moves_by_gradients:
        method = replace(method, images=method.images or _SYNTHETIC_IMAGES_TO_EMBED)
    out_folder.require_usable(settings.out, resume=settings.resume)
    for run in runs:
        if run.model_folder and run.model_folder.exists() and not any(run.folder.rglob(RESULT)):
            raise UsageError(
                f"{run.model_folder} has lost its run in {run.folder}, so the total ε would miss it. Restore that "
                "folder, or choose another --out."
            )
    if isinstance(settings.data, str):
        require_apart(settings.out, settings.data, settings.reading)
    listed, splits = _read(settings, own := _own_data(settings))
    splits = with_subgroups(splits, settings.data, settings.reading, settings.by)
    if not isinstance(settings.data, str):  # The ranks get the settings, and have no use for the source.
        settings = replace(settings, data=type(settings.data).__name__, groups=None)
    runs = _with_possible_releases(runs, method, splits.train)
    preprocessing = _preprocessing(own, settings, is_needed=bool(_not_begun(runs))) if own else None
    runs = [replace(run, settings=settings, own_data=own, preprocessing=preprocessing) for run in runs]
    if _not_begun(runs):
        require_fit_for_privacy(splits.train)
    if any(run.release_folder for run in _not_begun(runs)):
        for images in (listed, splits.test):
            require_public(method.generator, images)
    if (
        not (settings.pretrained or settings.has_own_module)
        and len(splits.train) < _FEW_IMAGES
        and len(splits.train.image_shape) == 3
        and settings.data != EMBEDDED_DIGITS
    ):
        notify(
            f"With under {_FEW_IMAGES:,} images, private models that start from nothing are often poor. Add "
            "--pretrained to start from a public network."
        )
    out_folder.fixed_settings(settings, digests_of(splits))
    _check_data(splits, runs)
    if sites_of(splits.train) is not None:
        runs = [replace(run, partition="site") for run in runs]
        _check_sites(splits.train, runs)
    runs = _sized(runs, splits.train)
    runs = [with_the_model_s_recipe(run, splits.train) for run in runs]
    if runs[0].has_own_code:
        runs = _with_own_recipes(runs, splits.train)
    for run in () if settings.has_own_module else {run.arm.name: run for run in runs}.values():
        _try_the_model(run, splits.train)
    for run in runs:
        if run.arm.check is not None and run.repeat == 0:
            (sampling, steps), *_ = run.planned_epochs(splits.train)
            network = None if settings.has_own_module else run.module(splits.train).network
            run.arm.check(network, splits.train, run.budget, sampling.rate, run.steps(splits.train, steps))
    if runs[0].has_own_code and (unfinished := [run for run in runs if not run.result_file.exists()]):
        rehearse_each_arm(unfinished, splits)
    return Comparison(settings, runs, method, splits, listed)


def _with_possible_releases(runs: list[Run], method: Method, images: ImageSet) -> list[Run]:
    try:
        if any(run.arm.synthetic for run in runs):
            require_a_release_is_possible(method, images)
    except UsageError as error:
        if runs[0].settings.arms != DEFAULT_ARMS:
            raise
        notify(f"The arm pe_wgt is left out. {error}")
        return [run for run in runs if not run.arm.synthetic]
    return runs


def _own_data(settings: Settings) -> OwnData | None:
    data = settings.data
    if isinstance(data, PEDataModule):
        raise UsageError(
            "A comparison needs the real images, and makes its own releases. Give the PEDataModule's source."
        )
    if isinstance(data, L.LightningDataModule):
        loaders, module = loaders_of(data)
        return OwnData(loaders, settings.reading, settings.groups, module)
    if is_ready_for_a_module(data):
        return OwnData({"train": DataLoader(data)}, settings.reading, settings.groups)
    return None


def _preprocessing(own: OwnData, settings: Settings, *, is_needed: bool) -> Preprocessing:
    found = preprocessing_of(own, for_the_module=settings.has_own_module)
    if is_needed and own.extremes.objection:
        raise UsageError(own.extremes.objection)
    if is_needed and found.scale is None:
        notify(
            "Your data's preprocessing does more than resize, crop and scale, or cannot be followed. The models will "
            "take what your module does, and `lightning-wgt predict` cannot use them."
        )
    return found


def _with_own_recipes(runs: list[Run], images: ImageSet) -> list[Run]:
    own, settings = runs[0].own_data, runs[0].settings
    balances = own is not None and own.train.weights is not None and images.task.gives_classes
    if settings.has_own_module and not balances and images.task.gives_classes:
        batch = default_collate([made_up_like(images, 1)[0]]) if own is None else own.batch_of([own.black_record()])
        with seeded(0):
            balances = weighs_classes(settings.model(), batch)
    batch_size = own.train.batch_size if own and own.module else None
    return [
        replace(
            run, recipe=own_recipe(run.recipe, run.arm.name, settings, batch_size, balances=balances and run.arm.dpsgd)
        )
        for run in runs
    ]


def _sized(runs: list[Run], images: ImageSet) -> list[Run]:
    """The baseline gets the count of `dpsgd`, and so its recipe. Each of the two ledgers pays for that count."""
    runs = [run.sized(images) for run in runs]
    ours = {(run.budget, run.repeat): run.attempt for run in runs if run.arm.name == "dpsgd"}
    return [
        replace(run, attempt=ours.get((run.budget, run.repeat), run.attempt))
        if run.arm.name == "opacus" and Attempt.stored_in(run.folder) is None
        else run
        for run in runs
    ]


def _not_begun(runs: list[Run]) -> list[Run]:
    """The private runs that have nothing to lose by a refusal."""
    return [run for run in runs if run.budget and not (run.result_file.exists() or any(run.folder.rglob("*.jsonl")))]


def _stored_share(settings: Settings) -> float:
    return (
        float(out_folder.earlier_settings(settings.out).get("outsiders", _OUTSIDERS)) if settings.resume else _OUTSIDERS
    )


def _read(settings: Settings, own: OwnData | None) -> tuple[ImageSet, Splits]:
    """The training split, and the splits once the outsiders are taken from it.

    A comparison that an earlier version began goes on with the images as that version read them.
    """
    if stored := out_folder.earlier_settings(settings.out).get("data") if out_folder.is_old(settings.out) else None:
        with warnings.catch_warnings(action="ignore"), suppress(UsageError):
            if digests_of((found := _read_as(settings, is_old=False))[1]) == stored:
                return found
        return _read_as(replace(settings, reading=replace(settings.reading, old_reading=True)), is_old=True)
    return _read_as(settings, own, is_old=False)


def _read_as(settings: Settings, own: OwnData | None = None, *, is_old: bool) -> tuple[ImageSet, Splits]:
    def finished(splits: Splits) -> tuple[ImageSet, Splits]:
        if settings.reading.drop_overlaps:
            splits = splits.without_overlaps()
        elif not is_old:
            splits = with_an_unseen_test_split(splits)
        return splits.train, with_outsiders(splits, settings.outsiders or 0.0, _TEST_FRACTION)

    if own is not None:
        return finished(own.splits(0.0, _TEST_FRACTION, strict=bool(settings.outsiders)))
    as_given = Splits.read(
        settings.data, settings.reading, 0.0, _TEST_FRACTION, settings.groups, strict=bool(settings.outsiders)
    )
    if settings.has_own_module and settings.model.validates:
        return finished(as_given)
    splits = with_val_in_training(as_given)
    added = len(splits.train) - len(as_given.train)
    if (
        added
        and not settings.outsiders
        and out_folder.earlier_settings(settings.out).get("data") == digests_of(as_given)
    ):
        notify("This comparison began without the val split, and goes on without it. A new one would train on it.")
        return finished(as_given)
    if len(as_given.val):
        notify(
            f"No arm tunes by validation, so {added} of the {len(as_given.val)} val images join the training images."
            + (" The others are copies, or belong to test patients." if len(splits.val) else "")
        )
    listed, splits = finished(splits)
    if held_back := len(listed) - len(splits.train):
        notify(
            f"{held_back:,} of the {len(listed):,} training images are kept out of training, so that the membership "
            "attacks have outsiders that are drawn like the members. --outsiders 0 trains on all."
        )
    return listed, splits


def digests_of(splits: Splits) -> list[str]:
    return [digest_of(splits.train), digest_of(splits.test)]


def _plan(settings: Settings) -> list[Run]:
    budgets = settings.budgets()
    has_a_gpu = torch.cuda.device_count() > 0
    if settings.accelerator == "cuda" and not has_a_gpu:
        raise UsageError("--accelerator cuda needs a GPU, and torch finds none. Check nvidia-smi, or leave it out.")
    accelerator = "cuda" if has_a_gpu and settings.accelerator != "cpu" else "cpu"
    runs = []
    for name, recipe in recipes_for(settings.arms, settings.recipes).items():
        arm = ARMS[name]
        if arm.pooled and settings.devices < 2:
            raise UsageError(f"{name} shares its noise among sites, so it needs --devices 2 or more.")
        for budget in budgets if arm.is_private else [None]:
            for repeat in range(settings.repeats):
                ranks = 1 if arm.one_process else settings.devices
                run = Run(arm, repeat, budget, recipe, ranks, accelerator, settings)
                stem = "release-pooled" if arm.pooled else "release"
                folder = stem if (budget, repeat) == (budgets[0], 0) else run.name.replace(name, stem)
                runs.append(replace(run, release_folder=settings.out / folder) if arm.synthetic else run)
    return runs


def with_the_model_s_recipe(run: Run, images: ImageSet) -> Run:
    is_pretrained = run.settings.starts_from_a_backbone
    recipe: Callable[..., Recipe] = recipe_for_numbers if images.task == REGRESSION else pretrained_recipe
    if images.task.has_masks:
        recipe = partial(recipe_for_masks, is_pretrained=is_pretrained)
    elif not is_pretrained:
        return run
    mu = gaussian_mu(run.budget) if run.budget and run.arm.dpsgd else None
    variance = run.ranks / (run.ranks - 1) if run.arm.pooled else run.ranks
    default = partial(recipe, size=run.size(images), mu=mu, variance=variance)
    return replace(run, recipe=recipes_for([run.arm.name], run.settings.recipes, default)[run.arm.name])


def _check_data(splits: Splits, runs: list[Run]) -> None:
    ranks = max(run.ranks for run in runs)
    if len(splits.test) < 2 or len(splits.train) < 8 * ranks:
        raise UsageError(
            f"{len(splits.train)} training and {len(splits.test)} test images are too few to compare anything on "
            f"{ranks} devices. Add images, train on all with --outsiders 0, or lower --devices."
        )
    splits.test.task.check_scorable(splits.test.labels)
    if runs[0].sensitivity(splits.train) and not any(run.arm.dpsgd for run in runs):
        raise UsageError("--sensitivity is met by the arms under DP-SGD. Add dpsgd to --arms, or leave it out.")
    if runs[0].settings.target_range and splits.train.task != REGRESSION:
        raise UsageError("--target-range is for regression. Add --task regression, or leave it out.")
    if splits.train.task.gives_classes and len(np.unique(splits.train.labels)) < 2:
        raise UsageError("Only one class has training images, and a classifier needs at least two. Add another class.")
    for run in runs:
        if run.arm.dpsgd and (patients := count_units(splits.train)) < 8 * run.ranks:
            raise UsageError(
                f"{patients} training patients are too few for {run.arm.name}, which needs 8 on each of its devices. "
                "Add patients, train on all with --outsiders 0, or leave it out of --arms."
            )


def _try_the_model(run: Run, images: ImageSet) -> None:
    with seeded(0):
        model = run.module(images)
        try:
            model(torch.rand(2, *Preprocessing.of(images).input_shape)).sum().backward()
        except Exception as error:  # A network fails with many unrelated types.
            raise UsageError(
                f"--model {run.settings.model} cannot train on images of the shape {images.image_shape}: {error!r}. "
                "Choose another model or --size."
            ) from error


def _check_sites(images: ImageSet, runs: list[Run]) -> None:
    """Each site spends the whole budget, so a patient at two of them would lose more than the stated ε."""
    sites = split_across_sites(images, max(run.ranks for run in runs), "site")
    by_site = [run.arm.name for run in runs if run.arm.noise_at_each_site]
    if sum(map(count_units, sites)) > count_units(images) and by_site:
        raise UsageError(
            f"Some patients have training images at several sites, and the ε of {by_site[0]} would not hold for them. "
            f"List each patient under one site, or leave {by_site[0]} out of --arms."
        )
    if any(run.arm.noise_at_each_site for run in _not_begun(runs)):
        require_fit_for_privacy(sites[0])
