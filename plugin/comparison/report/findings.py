"""What the attacks found against each arm, as verdicts and in plain words."""

from collections import defaultdict
from typing import Any, NamedTuple

from lightning_wgt.audit import verdicts
from lightning_wgt.audit.verdicts import COULD_NOT_TELL, DOES_NOT_APPLY, LEAKS, NO_LEAK_FOUND, Findings
from lightning_wgt.comparison.report.answer import answer, is_at_chance, listed, warnings
from lightning_wgt.comparison.results import Row, inverts, rows

QUESTIONS = {
    "membership": "Does the result show who was in the data?",
    "inversion": "Do the messages during training give away images?",
    "copies": "Do the synthetic images copy real ones?",
}
MEANINGS = {
    LEAKS: "An attack succeeded, and its controls rule out chance.",
    NO_LEAK_FOUND: "The attack failed, although it succeeds on these data where there is something to find. A stronger "
    "attack might not fail.",
    COULD_NOT_TELL: "The attack did not run, was not shown to work on these data, or had no fair control. This is no "
    "reassurance.",
    DOES_NOT_APPLY: "Our inversions rebuild only flat images that are sorted into classes. Without a guarantee, "
    "assume that the messages give images away.",
}

_FAIR = "Keep a random part of the training images out for it, with --outsiders 0.1."

NO, CHECK_FIRST, YES = _WORDS = "No", "Check first", "Yes"
MODEL, RELEASE = "model", "release"


class Clearance(NamedTuple):
    """Whether an arm's outputs may be published. Its guarantee allows that, and a measurement can only object."""

    word: str
    reason: str

    def __str__(self) -> str:
        return f"{self.word}: {self.reason}" if self.reason else self.word


class Verdicts(NamedTuple):
    """One for each of the `QUESTIONS`. Only an arm with a release has `copies`."""

    membership: str
    inversion: str
    copies: str | None


def of_each_arm(outcome: dict[str, Any]) -> list[tuple[Row, Verdicts]]:
    everything = rows(outcome)
    # An inversion is shown to work here if it rebuilt images from any arm's messages.
    inversion_works = any(_rebuilt(row, "inversion", "inversion_as_trained") for row in everything)

    def of_inversion(row: Row) -> str:
        if not inverts(outcome):
            return DOES_NOT_APPLY
        if _rebuilt(row, "inversion", "inversion_as_trained"):
            return LEAKS
        has_run = all(found.get("inversion") and found.get("inversion_as_trained") for found in _audits(row))
        # Without a guarantee the messages hold the exact gradient, so a failure there shows only the attack's limits.
        return NO_LEAK_FOUND if inversion_works and has_run and row.epsilon else COULD_NOT_TELL

    def of_copies(row: Row) -> str | None:
        return verdicts.worst_of(map(verdicts.of_copies, _audits(row))) if row.about.synthetic else None

    return [
        (row, Verdicts(verdicts.of_membership(_audits(row)), of_inversion(row), of_copies(row))) for row in everything
    ]


def as_json(outcome: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"arm": row.arm, "epsilon": row.epsilon, **own._asdict()} for row, own in of_each_arm(outcome)]


def _audits(row: Row) -> list[Findings]:
    """Of every site and repeat."""
    return [found for site in row.by_site() for found in site.values("leakage")]


def _rebuilt(row: Row, *settings: str) -> bool:
    return any(verdicts.rebuilt_an_image(found.get(setting)) for found in _audits(row) for setting in settings)


def clearances(outcome: dict[str, Any]) -> dict[tuple[str, float | None, str], Clearance]:
    """By arm, ε, and `MODEL` or `RELEASE`. The terminal and both pages all go by this."""
    found: dict[tuple[str, float | None, str], Clearance] = {}
    for row, own in of_each_arm(outcome):
        of_the_attacks, is_useless = clearance_of(own), is_at_chance(row, outcome["data"]["classes"])
        useless = "is not clearly better than guessing, so patients would bear a risk for nothing"
        if row.epsilon is None:
            found[row.arm, None, MODEL] = Clearance(NO, "it has no guarantee")
            continue
        for kind, if_useless in (
            (MODEL, Clearance(NO, f"it {useless}")),
            (RELEASE, Clearance(CHECK_FIRST, f"the model that learnt from it {useless}")),
        )[: 1 + row.about.synthetic]:
            worst, *others = sorted(
                [of_the_attacks, *[if_useless] * is_useless], key=lambda one: _WORDS.index(one.word)
            )
            reasons = filter(None, [worst.reason, *(one.reason for one in others if one.word == worst.word)])
            found[row.arm, row.epsilon, kind] = Clearance(worst.word, ", and ".join(reasons))
    return found


def clearance_of(own: Verdicts) -> Clearance:
    if own.copies == LEAKS:
        return Clearance(NO, "near copies of private images were found")
    if own.inversion == LEAKS:
        return Clearance(CHECK_FIRST, "images seem to have been rebuilt, which the guarantee should prevent")
    if own.copies == COULD_NOT_TELL:
        return Clearance(CHECK_FIRST, "the search for copies could not tell, so look at the closest pairs")
    if own.membership == LEAKS:
        return Clearance(CHECK_FIRST, "an attack found members, so make sure that this ε is small enough")
    return Clearance(YES, "")


def about_a_shift(outcome: dict[str, Any]) -> list[str]:
    shifted = [found for row in rows(outcome) for found in _audits(row) if verdicts.has_shifted_test_images(found)]
    if not shifted:
        return []
    is_fair = all((found.get("membership") or {}).get("outsiders_like_members") for found in shifted)
    return [
        "The test images are shifted against the training images, as those of another scanner would be: a model that "
        "saw neither tells them apart. "
        + (
            "The attacks used images that were kept out of training at random instead."
            if is_fair
            else "An attack that tells them apart therefore shows nothing."
        )
    ]


def in_words(outcome: dict[str, Any]) -> list[str]:
    each = of_each_arm(outcome)
    everything = [row for row, _ in each]
    cases = {
        "There is no privacy guarantee for {}, whatever the attacks find.": [
            r for r in everything if r.epsilon is None
        ],
        "An attack told the training images from held-out ones for {}.": [
            r for r, own in each if own.membership == LEAKS
        ],
        "With one image in a step, private images were rebuilt from the messages of {}.": [
            row for row in everything if _rebuilt(row, "inversion")
        ],
        "At the batch size really used, private images were rebuilt from {}.": [
            row for row in everything if _rebuilt(row, "inversion_as_trained")
        ],
        "The release of {} holds near copies of private images. Do not publish it.": [
            row for row, own in each if own.copies == LEAKS
        ],
    }
    return [*(sentence.format(listed(some)) for sentence, some in cases.items() if some), *about_a_shift(outcome)]


def doubts(outcome: dict[str, Any]) -> list[str]:
    """Why each "could not tell" is one, and what would settle it."""
    arms = defaultdict[tuple[str, str], list[Row]](list)
    for row, own in of_each_arm(outcome):
        for question, why in (
            ("membership", _why_of_members),
            ("inversion", _why_of_messages),
            ("copies", _why_of_copies),
        ):
            if getattr(own, question) == COULD_NOT_TELL:
                arms[question, why(row)].append(row)
    return [f"{question.capitalize()}, for {listed(some)}: {reason}" for (question, reason), some in arms.items()]


def _why_of_members(row: Row) -> str:
    attacks = [found.get("membership") or {} for found in _audits(row)]
    if not all(attacks):
        return "the attack could not run. A notice during the run said why. Mend that, and compare again."
    if not all(own.get("null_control") and own.get("positive_control") for own in attacks):
        return "the controls did not run, which for a large model takes more work. Raise --attack-seconds."
    if any(map(verdicts.outsiders_differ, _audits(row))):
        return f"even a model that saw neither group tells them apart, so the attack is not fair. {_FAIR}"
    if not all(map(verdicts.attack_works, _audits(row))):
        return (
            "the attack failed even against a model that was overfitted on purpose, so it is too weak on these data. "
            "Raise --attack-seconds, or give it more held-out images with a larger --outsiders."
        )
    return f"the attack had some success, but no more than a shift in the held-out images could explain. {_FAIR}"


def _why_of_messages(row: Row) -> str:
    if not all(found.get("inversion") and found.get("inversion_as_trained") for found in _audits(row)):
        return "an inversion did not run, as in a run that was resumed. Compare again without a break."
    if row.epsilon is None:
        return (
            "no image was rebuilt, but these messages hold the exact gradient, so a stronger attack might. Assume that "
            "they leak, or raise --attack-seconds."
        )
    return (
        "no image was rebuilt from any arm, so the attack is not shown to work on this model. Keep nonprivate in "
        "--arms, and raise --attack-seconds."
    )


def _why_of_copies(row: Row) -> str:
    if not all(found.get("release") for found in _audits(row)):
        return "the search could not run. A notice during the run said why. Mend that, and compare again."
    return "some synthetic images are very close to private ones, which may be chance. Look at the closest pairs."


def in_short(outcome: dict[str, Any]) -> list[str]:
    """For the terminal."""
    lines = [
        f"{row.label}. "
        + " ".join(f"{name.capitalize()}: {verdict}." for name, verdict in own._asdict().items() if verdict)
        for row, own in of_each_arm(outcome)
    ]
    advice = answer(outcome, copying(outcome)).sentences()
    return [*warnings(outcome), *advice, *lines, *doubts(outcome), *about_a_shift(outcome)]


def copying(outcome: dict[str, Any]) -> list[Row]:
    return [row for row, own in of_each_arm(outcome) if own.copies == LEAKS]
