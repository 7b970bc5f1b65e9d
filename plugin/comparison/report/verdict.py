"""The report's opening, in plain words, computed from the results."""

from statistics import fmean
from typing import Any

from scipy import stats

from lightning_wgt.audit.inversion import ATTACKS
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.results import Row, rows
from lightning_wgt.data.problems import some_of

_CLEARLY_ABOVE_CONTROL = 5.0
_POOR_RECALL = 0.5


def rebuilt_images(row: Row, setting: str) -> bool:
    """Whether some attack came clearly closer to the private images than to held-out ones, and than a blind guess."""
    for attack in ATTACKS:
        for scores in (scores for site in row.by_site() for scores in site.values("leakage", setting, attack)):
            for score, control in (("psnr", "held_out_psnr"), ("worst_psnr", "held_out_worst_psnr")):
                if scores[score] > max(scores[control] or 0.0, scores["guess_psnr"]) + _CLEARLY_ABOVE_CONTROL:
                    return True
    return False


def revealed_members(row: Row, tests: int) -> bool:
    """Whether an attack beat chance, by AUC or by its true-positive rate at a low false-positive rate.

    The 95% intervals are widened for the number of `tests`, or one of them would often pass by luck.
    """
    widening = stats.norm.isf(0.025 / tests / 3) / stats.norm.isf(0.025)

    def above(chance: float, value: float, lowest: float) -> bool:
        return value - widening * (value - lowest) > chance

    return any(
        above(0.5, found["auc"], found["auc_interval"][0])
        # A rate that rests on a handful of held-out images is rough, so it must be well above chance.
        or any(
            above(3 * float(rate), tpr["value"], tpr["interval"][0]) for rate, tpr in found["tpr_at_fpr"].items() if tpr
        )
        for found in _membership_results(row)
    )


def _membership_results(row: Row) -> list[dict[str, Any]]:
    return [found for site in row.by_site() for repeats in site.membership_attacks().values() for found in repeats]


def _was_fully_attacked(row: Row) -> bool:
    attacks = ["membership", "inversion", "inversion_as_trained", *["release"] * ARMS[row.arm].synthetic]
    return all(len(site.values("leakage", attack)) == len(site.runs) for site in row.by_site() for attack in attacks)


def verdict(outcome: dict[str, Any]) -> list[str]:
    everything = rows(outcome)
    private = [row for row in everything if row.epsilon is not None]
    exposed = [row for row in everything if row.epsilon is None]
    sentences = [
        _best_at(epsilon, private, exposed) for epsilon in sorted({row.epsilon for row in private if row.epsilon})
    ]
    for row in everything:
        if row.multilabel:
            sentences += _no_better_than_chance(row, outcome["data"]["classes"])
            continue
        recalls = {
            name: value for name in outcome["data"]["classes"] if (value := row.mean("recall", name)) is not None
        }
        if recalls and (lowest := min(recalls.values())) < _POOR_RECALL:
            name = min(recalls, key=recalls.__getitem__)
            sentences.append(f"{row.label} recognises only {lowest:.0%} of the class {name}.")
    found = outcome["data"].get("hygiene", {})
    in_both = [counts.get("train and test") for kind, counts in found.items() if kind.endswith("_in_two_splits")]
    if any(in_both) and "dropped" not in found:
        sentences.append("Some test images or patients are in the training data too, so these figures look too good.")
    if exposed:
        sentences.append(f"There is no privacy guarantee for {_listed(exposed)}, whatever the attacks find.")

    worst_case = [row for row in everything if rebuilt_images(row, "inversion")]
    as_trained = [row for row in everything if rebuilt_images(row, "inversion_as_trained")]
    attacked = [row for row in everything if row.values("leakage", "inversion")]
    if worst_case:
        sentences.append(f"At batch size 1, private images were rebuilt from the messages of {_listed(worst_case)}.")
    if as_trained:
        sentences.append(f"At the batch size really used, private images were rebuilt from {_listed(as_trained)}.")
    if held := [row for row in attacked if row not in worst_case and row not in as_trained]:
        sentences.append(
            f"The inversion attacks did not clearly beat their controls against {_listed(held)}. A failed attack "
            "proves nothing."
        )
    if missed := [row for row in everything if not _was_fully_attacked(row)]:
        sentences.append(f"Some attacks could not be run against {_listed(missed)}, so a leak may have been missed.")

    tested = [row for row in everything if _membership_results(row)]
    tests = sum(len(_membership_results(row)) for row in tested)
    if revealing := [row for row in tested if revealed_members(row, tests)]:
        sentences.append(
            f"An attack told the training images from held-out ones better than chance for {_listed(revealing)}."
        )
    elif tested:
        sentences.append("Membership inference did no better than chance against any model that it tested.")
    if copying := [row for row in everything if any(row.values("leakage", "release", "copied"))]:
        sentences.append(f"The release of {_listed(copying)} holds near copies of private images. Do not publish it.")
    elif doubtful := [row for row in everything if any(row.values("leakage", "release", "near_copies"))]:
        sentences.append(
            f"The release of {_listed(doubtful)} comes very close to some private images, but also to held-out ones. "
            "Look at the closest pairs."
        )
    elif any(row.values("leakage", "release") for row in everything):
        sentences.append("No release was found to copy a private image.")
    if sum(len(row.runs) for row in private) > 1:
        sentences.append(
            "Each private run has its own budget. Publishing the outputs of all of them costs ε = "
            f"{outcome['total_epsilon']:g}."
        )
    return sentences


def _no_better_than_chance(row: Row, classes: list[str]) -> list[str]:
    lowest = {name: [low for low, _ in row.values("class_auroc_interval", name)] for name in classes}
    missed = [name for name, ends in lowest.items() if ends and fmean(ends) <= 0.5]
    return [f"{row.label} is not clearly better than chance for {some_of(missed, 5)}."] if missed else []


def _best_at(epsilon: float, private: list[Row], exposed: list[Row]) -> str:
    best, *others = sorted((row for row in private if row.epsilon == epsilon), key=lambda row: -row.score)
    kind = "a mean AUROC of " if best.multilabel else ""
    sentence = f"With a guarantee of ε = {epsilon:g}, {best.arm} reached {kind}{best.score:.1%}"
    for other in others:
        close = best.score - other.score < max(best.margin, other.margin)
        sentence += f", and {other.arm} {other.score:.1%}" + (" (too close to call)" if close else "")
    if exposed:
        sentence += f". Without one, the best was {max(row.score for row in exposed):.1%}"
    return sentence + "."


def _listed(some: list[Row]) -> str:
    *firsts, last = (row.label for row in some)
    return f"{', '.join(firsts)} and {last}" if firsts else last
