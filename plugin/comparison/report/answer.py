"""Which model to use and what privacy costs, in plain words, computed from the results."""

from statistics import fmean
from typing import Any, NamedTuple

from lightning_wgt.comparison.results import Row, measure_of, rows
from lightning_wgt.data.problems import some_of
from lightning_wgt.pages.rendering import shortened
from lightning_wgt.tasks.base import ACCURACY, Measure
from lightning_wgt.tasks.scores import Estimate

_IGNORED_RECALL, _POOR_RECALL = 0.1, 0.5
_FEWEST_IMAGES_OF_A_SUBGROUP = 10
_OF_A_CLASS = {"recall": "recall", "class_auroc": "AUROC", "class_dice": "Dice"}


class KeyFigure(NamedTuple):
    title: str
    figure: str
    remark: str

    def __str__(self) -> str:
        return f"{self.title}: {self.figure} ({self.remark})."


class Answer(NamedTuple):
    advice: str
    figures: list[KeyFigure]
    remarks: list[str]

    def sentences(self) -> list[str]:
        return [self.advice, *map(str, self.figures), *self.remarks]


def _estimate(row: Row, measure: Measure) -> Estimate:
    found = row.estimate(measure.key)
    assert found is not None
    return found


def is_at_chance(row: Row, classes: list[str]) -> bool:
    tested = sum(row.mean("recall", name) is not None for name in classes) or len(classes)
    low, high = _estimate(row, measure := measure_of([row])).interval
    floor = row.task.chance(tested) or row.floor or 0.0
    return high >= floor if measure.lower_is_better else low <= floor


def _recalls_below(row: Row, classes: list[str], limit: float) -> dict[str, float]:
    recalls = {name: row.mean("recall", name) for name in classes if row.task.class_score == "recall"}
    return {name: value for name, value in recalls.items() if value is not None and value < limit}


def warnings(outcome: dict[str, Any]) -> list[str]:
    """The arms that have learnt nothing, and those that ignore a class."""
    sentences, classes, everything = [], outcome["data"]["classes"], rows(outcome)
    if useless := [row for row in everything if is_at_chance(row, classes)]:
        floor = "chance" if useless[0].floor is None else "one constant answer"
        verb, them = ("is", "it") if len(useless) == 1 else ("are", "them")
        sentences.append(f"{listed(useless)} {verb} not clearly better than {floor}. Do not use {them}.")
    for row in (row for row in everything if row not in useless):
        lowest = {name: [low for low, _ in row.values("class_auroc_interval", name)] for name in classes}
        missed = [name for name, ends in lowest.items() if ends and fmean(ends) <= 0.5]
        if ignored := _recalls_below(row, classes, _IGNORED_RECALL):
            named = some_of([f"{name} ({value:.0%} recognised)" for name, value in ignored.items()], 5)
            sentences.append(f"{row.label} all but ignores the class {named}.")
        elif missed and row.task.class_score == "class_auroc":
            sentences.append(f"{row.label} is not clearly better than chance for {some_of(missed, 5)}.")
    return sentences


def answer(outcome: dict[str, Any], barred: list[Row]) -> Answer:
    """`barred` are the arms that may not be published, which are never recommended."""
    everything, classes = rows(outcome), outcome["data"]["classes"]
    measure = measure_of(everything)
    scores, sign = {row.label: _estimate(row, measure) for row in everything}, -1 if measure.lower_is_better else 1
    ranked = sorted(everything, key=lambda row: -sign * scores[row.label].value)
    private, exposed = ([row for row in ranked if (row.epsilon is None) == kind] for kind in (False, True))
    usable = [row for row in private if row not in barred and not is_at_chance(row, classes)]
    usable = [row for row in usable if not _recalls_below(row, classes, _IGNORED_RECALL)] or usable
    close = [row for row in usable if _holds(scores[usable[0].label], scores[row.label].value)]
    chosen = min(close, key=lambda row: row.epsilon or 0) if close else (private or exposed)[0]
    if close:
        advice = f"Use {chosen.label} ({chosen.about.title})."
    elif private:
        is_flat = len(outcome["data"].get("image_shape", ())) < 4
        can_add = is_flat and not any(run.get("pretrained") for run in outcome["runs"])
        advice = f"Use none of the private models. Try {'--pretrained, ' * can_add}more patients or a larger ε."
    else:
        advice = "No arm with a privacy guarantee was trained, so none of these models may be published."
    figures = [_score(chosen, measure, is_advised=bool(close))]
    if private:
        figures.append(_cost(chosen, exposed[0] if exposed else None, measure))
    figures += _hurt_most(chosen, exposed[0], classes, measure) if private and exposed else []

    remarks = about_the_choice(outcome) * bool(close)
    if others := [
        f"{row.label} reaches {measure.shown(scores[row.label].value)}" + " (too close to call)" * (row in close)
        for row in private
        if row is not chosen
    ]:
        remarks.append(f"Beside it, {some_of(others, 6)}.")
    if close and (poor := _recalls_below(chosen, classes, _POOR_RECALL)):
        name = min(poor, key=poor.__getitem__)
        remarks.append(f"{chosen.label} recognises only {poor[name]:.0%} of the class {name}.")
    found = outcome["data"].get("hygiene", {})
    in_both = [counts.get("train and test") for kind, counts in found.items() if kind.endswith("_in_two_splits")]
    if any(in_both) and "dropped" not in found:
        remarks.append("Some test images or patients are in the training data too, so these figures look too good.")
    return Answer(advice, figures, remarks)


def _holds(found: Estimate, value: float) -> bool:
    return found.interval[0] <= value <= found.interval[1]


def _score(row: Row, measure: Measure, *, is_advised: bool) -> KeyFigure:
    found = _estimate(row, measure)
    remark = "95% interval " + " to ".join(map(measure.shown, found.interval))
    remark += "" if row.floor is None else f"; one constant answer gets {measure.shown(row.floor)}"
    title = f"Its {measure.title}" if is_advised else f"The best {measure.title}, of {row.label}"
    return KeyFigure(title, measure.shown(found.value), remark)


def _cost(private: Row, exposed: Row | None, measure: Measure) -> KeyFigure:
    if exposed is None:
        return KeyFigure("Privacy costs", "unknown", "no arm was trained without it; add nonprivate to --arms")
    own, without = _estimate(private, measure), _estimate(exposed, measure).value
    remark = f"the best model without a guarantee reaches {measure.shown(without)}"
    if (cost := _loss(own.value, without, measure)) <= 0:
        return KeyFigure("Privacy costs", "nothing measurable", remark)
    return KeyFigure(
        "Privacy costs", _amount(cost, measure), remark + ", a gap that may be chance" * _holds(own, without)
    )


def _hurt_most(private: Row, exposed: Row, classes: list[str], measure: Measure) -> list[KeyFigure]:
    """The class and the subgroup that lose most against the best model without a guarantee."""
    key, theirs = private.task.class_score, exposed.subgroups()
    of_a_class = (measure if key == "class_dice" else ACCURACY)._replace(title=_OF_A_CLASS.get(key, ""))
    by_class = {name: (private.estimate(key, name), exposed.mean(key, name)) for name in classes if key}
    by_subgroup = {
        ": ".join(name): (own.estimate(measure.key), theirs[name].mean(measure.key))
        for name, own in private.subgroups().items()
        if name in theirs and own.runs[0]["images"] >= _FEWEST_IMAGES_OF_A_SUBGROUP
    }
    figures, kind = [], "structure" if private.task.has_masks else "class"
    for title, pairs, unit in ((kind, by_class, of_a_class), ("subgroup", by_subgroup, measure)):
        known = {name: (own, without) for name, (own, without) in pairs.items() if own and without is not None}
        losses = {name: _loss(own.value, without, unit) for name, (own, without) in known.items()}
        if len(losses) > 1 and losses[name := max(losses, key=losses.__getitem__)] > 0:
            own, without = known[name]
            remark = f"its {unit.title} goes from {unit.shown(without)} to {unit.shown(own.value)}"
            figures.append(
                KeyFigure(
                    f"The {title} hurt most",
                    shortened(name, 44),
                    remark + ", a gap that may be chance" * _holds(own, without),
                )
            )
    return figures


def _loss(private: float, without: float, measure: Measure) -> float:
    """0 if it would be shown as nothing."""
    loss = private - without if measure.lower_is_better else without - private
    return loss * (loss >= 0.0005 * (without if measure.lower_is_better else 1))


def _amount(loss: float, measure: Measure) -> str:
    return f"{100 * loss:.1f} points" if measure.factor > 1 else measure.shown(loss)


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
