"""What a forecast means for a study: whether it is worth its budget, what would help, and which method to use."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_wgt.forecast.curves import (
    MOST_PATIENTS,
    Study,
    accuracy_lost,
    is_measured,
    is_near_chance,
    likeliest_loss,
)
from lightning_wgt.privacy.events import Budget

_EPSILONS = (0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20)
_FROM_SCRATCH = 20_000


def forecast(study: Study, max_loss: float) -> dict[str, Any]:
    """As `plan --json` prints it. What is needed keeps the high end of the range under `max_loss`."""
    found = {
        "format": 1,
        **{name: getattr(study, name) for name in ("patients", "classes", "rarest", "sites")},
        **vars(study.budget),
        "accuracy_lost": list(likeliest_loss(study)),
        "accuracy_lost_in_9_of_10": list(accuracy_lost(study)),
        "near_chance": is_near_chance(study),
        "is_within_the_measurements": is_measured(study),
        "max_loss": max_loss,
        "patients_needed": patients_needed(study, max_loss),
        "epsilon_needed": next((e for e in _EPSILONS if accuracy_lost(_at(study, e))[1] <= max_loss), None),
        "method": "dpsgd" if study.sites == 1 else "dpsgd_pooled",
    }
    if study.sites > 1:
        found["accuracy_lost_without_pooling"] = list(accuracy_lost(replace(study, pooled=False)))
    return found


def patients_needed(study: Study, max_loss: float) -> int | None:
    """In two digits, since the curves are no more exact than that."""
    counts = (round(digits * 10**power) for power in range(8) for digits in (10, 12, 15, 20, 25, 30, 40, 50, 60, 80))
    usable = (count for count in counts if study.sites <= count <= MOST_PATIENTS)
    return next((count for count in usable if accuracy_lost(replace(study, patients=count))[1] <= max_loss), None)


def _at(study: Study, epsilon: float) -> Study:
    return replace(study, budget=Budget(epsilon, study.budget.delta))


def in_short(study: Study, unit: str = "patient") -> Iterator[str]:
    """For a run that is about to begin."""
    yield f"At ε = {study.budget.epsilon:g}, privacy will cost {_points(likeliest_loss(study))} of balanced accuracy."
    if is_near_chance(study):
        cure = f"About {needed:,} {unit}s would lose under 15." if (needed := patients_needed(study, 0.15)) else ""
        yield f"The model may well be NEAR CHANCE, and its budget wasted. {cure}"


def in_words(found: dict[str, Any]) -> Iterator[str]:
    chance, epsilon = 1 / found["classes"], f"ε = {found['epsilon']:g}"
    yield (
        f"With {found['patients']:,} patients in {found['classes']} classes at {epsilon}, privacy will cost "
        f"{_points(found['accuracy_lost'])} of balanced accuracy."
    )
    if found["near_chance"]:
        yield f"The model may well be NEAR CHANCE, which is {chance:.0%}. Do not spend a budget on this."
    yield "That is for DP-SGD on a pretrained backbone."
    if (wide := found["accuracy_lost_in_9_of_10"]) != found["accuracy_lost"]:
        yield f"It is the likeliest part of a wider range: on public data, such studies lost {_points(wide)}."
    if not found["is_within_the_measurements"]:
        yield "This study lies outside those that were measured, so trust the range less, and try --like."
    patients, budget = found["patients_needed"], found["epsilon_needed"]
    start = f"To lose at most {100 * found['max_loss']:g} points"
    if wide[1] <= found["max_loss"]:
        less = min(patients or math.inf, found["patients"]), min(budget or math.inf, found["epsilon"])
        yield f"{start}, this is enough. The least that would do is {less[0]:,} patients, or else ε = {less[1]:g}."
    elif patients is None:
        yield f"{start} cannot be promised, as two runs differ by about as much. Raise --max-loss."
    else:
        otherwise = f"ε = {budget:g} with these" if budget else f"more than ε = {_EPSILONS[-1]} with these"
        yield f"{start}, you need about {patients:,} patients at {epsilon}, or {otherwise}."
    yield from _about_the_method(found)
    if own := found.get("rehearsal"):
        runs = ", ".join(f"{score:.1%}" for score in own["with_privacy"])
        yield (
            f"On {own['source']}, a rehearsal got {own['without_privacy']:.1%} without privacy and {runs} with it: a "
            f"cost of {100 * own['accuracy_lost']:.1f} points."
        )
        if own["images"] < found["patients"]:
            yield f"It had {own['images']:,} images, and got a budget that makes up for the others."
    low, high = found["minutes"]
    yield f"On this machine, compare --pretrained --arms nonprivate,dpsgd takes {low:.0f} to {math.ceil(high)} minutes."
    yield "No private data was read, and no budget was spent."


def _about_the_method(found: dict[str, Any]) -> Iterator[str]:
    if found["sites"] == 1:
        yield "Method: DP-SGD with --pretrained (--arms dpsgd)."
    else:
        yield (
            "Method: DP-SGD with --pretrained and pooled noise (--arms dpsgd_pooled). If no site may trust the others, "
            f"each adds all the noise (dpsgd_wgt), which costs {_points(found['accuracy_lost_without_pooling'])}."
        )
    if found["patients"] < _FROM_SCRATCH:
        yield "Do not train from scratch on so few: that loses far more."
    yield "Make synthetic images only if others must train their own models. Those lose more, and need a public pool."


def _points(ends: Any) -> str:
    low, high = (round(100 * end) for end in ends)
    return f"{low} to {high} points" if low > 0 else f"up to {max(high, 1)} point{'s' * (high > 1)}"
