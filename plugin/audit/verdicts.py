"""What the attacks' figures allow one to say, given their controls."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_wgt.audit.inversion import ATTACKS

LEAKS, NO_LEAK_FOUND, COULD_NOT_TELL = "leaks", "no leak found by an attack that works here", "could not tell"
DOES_NOT_APPLY = "no attack applies"
FALSE_ALARMS = 0.005
"""The chance that a model without a leak is said to leak its members, over all the attacks on it."""
_CLEARLY_ABOVE_CONTROL = 5.0
_STANDARD_ERRORS = 2.58

Findings = Mapping[str, Any]
"""`Leakage.results` of one site. Those that an earlier release stored have no controls."""


def membership_attacks(found: Findings) -> dict[str, Findings]:
    loss, release = found.get("membership") or {}, found.get("release") or {}
    attacks = {
        "Loss": loss,
        "Likelihood ratio": loss.get("likelihood_ratio"),
        "Distance to the release": release.get("membership"),
        "Distance to the release, in features": release.get("in_features", {}).get("membership"),
    }
    return {name: attack for name, attack in attacks.items() if attack}


def worst_of(verdicts: Iterable[str]) -> str:
    seen = set(verdicts)
    return LEAKS if LEAKS in seen else NO_LEAK_FOUND if seen == {NO_LEAK_FOUND} else COULD_NOT_TELL


def of_membership(audits: Sequence[Findings]) -> str:
    """One verdict for the audits of several sites or repeats."""
    level = FALSE_ALARMS / max(sum(len(membership_attacks(found)) for found in audits), 1)
    return worst_of(_of_one_audit(found, level) for found in audits)


def _of_one_audit(found: Findings, level: float) -> str:
    attacks, loss = membership_attacks(found).values(), found.get("membership") or {}
    are_alike = loss.get("outsiders_like_members", False)
    successes = [attack for attack in attacks if attack.get("p_value", 1.0) < level]
    if outsiders_differ(found):
        return COULD_NOT_TELL
    if any(are_alike or _beats_its_null_control(attack) for attack in successes):
        return LEAKS
    is_fair = are_alike or loss.get("null_control")
    return NO_LEAK_FOUND if is_fair and attack_works(found) and not successes else COULD_NOT_TELL


def _beats_its_null_control(attack: Findings) -> bool:
    """A shift too small to show by itself must not pass for a leak, so the control's whole effect is taken off."""
    if not (null := attack.get("null_control")):
        return False
    excess = attack["auc"] - 0.5 - abs(null["auc"] - 0.5)
    return bool(excess > _STANDARD_ERRORS * math.hypot(_error_by_chance(attack), _error_by_chance(null)))


def _error_by_chance(attack: Findings) -> float:
    """The standard error of an AUC between groups that are alike."""
    members, outsiders = attack["members"], attack["outsiders"]
    return math.sqrt((members + outsiders + 1) / (12 * members * outsiders))


def attack_works(found: Findings) -> bool:
    """Whether the attack caught a model that was overfitted on purpose."""
    control = (found.get("membership") or {}).get("positive_control")
    return bool(control and control["p_value"] < FALSE_ALARMS)


def outsiders_differ(found: Findings) -> bool:
    """Whether an attack tells the members from the outsiders even with a model or a release that saw neither."""
    controls = [null for attack in membership_attacks(found).values() if (null := attack.get("null_control"))]
    return any(null["p_value_either_way"] < FALSE_ALARMS / len(controls) for null in controls)


def has_shifted_test_images(found: Findings) -> bool:
    """Whether the test images are shifted against the training images."""
    loss = found.get("membership") or {}
    if control := loss.get("test_control"):
        return bool(control["p_value_either_way"] < FALSE_ALARMS)
    return outsiders_differ(found) and not loss.get("outsiders_like_members")


def of_copies(found: Findings) -> str:
    """The search needs no positive control, as it compares every private image and so cannot miss an exact copy."""
    if not (release := found.get("release")):
        return COULD_NOT_TELL
    searches, is_fair = [release, *filter(None, [release.get("in_features")])], not outsiders_differ(found)
    # There are far more private images than held-out ones, so a few near copies among them alone can be chance.
    is_beyond_chance = is_fair and any(own["copied"] and own.get("p_value", 0.0) < FALSE_ALARMS for own in searches)
    if is_beyond_chance or (release["copied"] and release.get("exact_copies")):
        return LEAKS
    return COULD_NOT_TELL if release["copied"] or release["near_copies"] else NO_LEAK_FOUND


def decibels_of_success(scores: Findings) -> float | None:
    """The PSNR above which an image counts as rebuilt, or None if none is.

    An inversion must come clearly closer to the private images than to held-out ones, and than a blind guess does:
    on average, or else for its best image.
    """
    for score, control in (("psnr", "held_out_psnr"), ("worst_psnr", "held_out_worst_psnr")):
        if scores[score] > (needed := max(scores[control] or 0.0, scores["guess_psnr"]) + _CLEARLY_ABOVE_CONTROL):
            return float(needed)
    return None


def rebuilt_an_image(inversion: Findings | None) -> bool:
    return any(decibels_of_success(inversion[name]) for name in ATTACKS if inversion and inversion.get(name))
