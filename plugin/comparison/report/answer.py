"""Which model to use and what privacy costs, in plain words, computed from the results."""

from statistics import fmean
from typing import Any

from lightning_wgt.comparison.results import Row, rows
from lightning_wgt.data.problems import some_of
from lightning_wgt.tasks.base import Measure

_IGNORED_RECALL, _POOR_RECALL = 0.1, 0.5


def measure_of(some: list[Row]) -> Measure:
    """The figure that ranks the rows. A run of the first release has only the headline."""
    task = some[0].task
    return task.ranking if all(row.values(task.ranking.key) for row in some) else task.headline


def _estimate(row: Row, key: str) -> tuple[float, float]:
    """The figure, and the distance to the lower end of its 95% interval."""
    value = fmean(row.values(key))
    return value, row.margin if key == "accuracy" else value - fmean(low for low, _ in row.values(f"{key}_interval"))


def is_at_chance(row: Row, classes: list[str]) -> bool:
    tested = sum(row.mean("recall", name) is not None for name in classes) or len(classes)
    value, margin = _estimate(row, (measure := measure_of([row])).key)
    floor = row.task.chance(tested) or row.floor or 0.0
    return value + margin >= floor if measure.lower_is_better else value - margin <= floor


def _recalls_below(row: Row, classes: list[str], limit: float) -> dict[str, float]:
    recalls = {name: row.mean("recall", name) for name in classes if row.task.class_score == "recall"}
    return {name: value for name, value in recalls.items() if value is not None and value < limit}


def warnings(outcome: dict[str, Any]) -> list[str]:
    """The arms that have learnt nothing, and those that ignore a class."""
    sentences, classes = [], outcome["data"]["classes"]
    for row in rows(outcome):
        lowest = {name: [low for low, _ in row.values("class_auroc_interval", name)] for name in classes}
        missed = [name for name, ends in lowest.items() if ends and fmean(ends) <= 0.5]
        if is_at_chance(row, classes):
            floor = "chance" if row.floor is None else "one constant answer"
            sentences.append(f"{row.label} is not clearly better than {floor}. Do not use it.")
        elif ignored := _recalls_below(row, classes, _IGNORED_RECALL):
            named = some_of([f"{name} ({value:.0%} recognised)" for name, value in ignored.items()], 5)
            sentences.append(f"{row.label} all but ignores the class {named}.")
        elif missed and row.task.class_score == "class_auroc":
            sentences.append(f"{row.label} is not clearly better than chance for {some_of(missed, 5)}.")
    return sentences


def answer(outcome: dict[str, Any], copying: list[Row]) -> list[str]:
    """`copying` are the arms whose release holds copies of private images, which are never recommended."""
    everything, classes = rows(outcome), outcome["data"]["classes"]
    measure = measure_of(everything)
    scores, sign = {row.label: _estimate(row, measure.key) for row in everything}, -1 if measure.lower_is_better else 1
    ranked = sorted(everything, key=lambda row: -sign * scores[row.label][0])
    private, exposed = ([row for row in ranked if (row.epsilon is None) == kind] for kind in (False, True))
    if not private:
        return ["No arm with a privacy guarantee was trained, so none of these models may be published."]
    usable = [row for row in private if row not in copying and not is_at_chance(row, classes)]
    if not usable:
        untried = (
            ""
            if len(outcome["data"]["image_shape"]) > 3 or any(run.get("pretrained") for run in outcome["runs"])
            else "--pretrained, "
        )
        return [f"Use none of the private models. Try {untried}more images or a larger ε."]
    usable = [row for row in usable if not _recalls_below(row, classes, _IGNORED_RECALL)] or usable
    best, margin = scores[usable[0].label]
    close = [row for row in usable if sign * (best - scores[row.label][0]) <= margin]
    chosen = min(close, key=lambda row: row.epsilon or 0)
    value = scores[chosen.label][0]
    sentences = [f"Use {chosen.label} ({chosen.about.title}). Its {measure.title} is {measure.shown(value)}."]
    if chosen.floor is not None:
        sentences.append(f"One constant answer for every image reaches {measure.shown(chosen.floor)}.")
    sentences += about_the_choice(outcome)
    if exposed:
        cost = sign * measure.factor * (scores[exposed[0].label][0] - value)
        amount = f"{cost:.1f} points" if measure.factor > 1 else measure.shown(cost)
        is_none = cost < (0.05 if measure.factor > 1 else 0.001 * value)
        sentences.append(
            f"Privacy costs {'nothing that could be measured' if is_none else amount}: the best model without a "
            f"guarantee reaches {measure.shown(scores[exposed[0].label][0])}."
        )
    else:
        sentences.append("What privacy costs is unknown, as no arm was trained without it. Add nonprivate to --arms.")
    if others := [
        f"{row.label} reaches {measure.shown(scores[row.label][0])}" + " (too close to call)" * (row in close)
        for row in private
        if row is not chosen
    ]:
        sentences.append(f"Beside it, {some_of(others, 6)}.")
    if poor := _recalls_below(chosen, classes, _POOR_RECALL):
        name = min(poor, key=poor.__getitem__)
        sentences.append(f"{chosen.label} recognises only {poor[name]:.0%} of the class {name}.")
    found = outcome["data"].get("hygiene", {})
    in_both = [counts.get("train and test") for kind, counts in found.items() if kind.endswith("_in_two_splits")]
    if any(in_both) and "dropped" not in found:
        sentences.append("Some test images or patients are in the training data too, so these figures look too good.")
    return sentences


def about_the_choice(outcome: dict[str, Any]) -> list[str]:
    """Which of several models is published depends on all of them, so it gives away more than that one does."""
    if sum(run["epsilon"] is not None for run in outcome["runs"]) < 2:
        return []
    return [
        f"A model that is chosen by these results has ε = {outcome['total_epsilon']:g}, that of all private runs "
        "together, and no ε covers what the choice tells of the test images. Its own ε holds if you had settled on it "
        "beforehand."
    ]


def listed(some: list[Row]) -> str:
    *firsts, last = (row.label for row in some)
    return f"{', '.join(firsts)} and {last}" if firsts else last
