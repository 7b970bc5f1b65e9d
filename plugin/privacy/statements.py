"""Every guarantee in words. A stored release's statement must go on reading as it did when it was published."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_wgt.errors import notify
from lightning_wgt.privacy.accounting import Tally, epsilon_of
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.spending import rounded_up, whole_budget

SETTINGS = {
    "classes": "the class names",
    "size": "the image size",
    "channels": "the number of channels",
    "intensity_range": "the intensity range",
}
"""A guarantee treats these as public, even where they were read off the private files."""
COUNTED, GIVEN, EXACT = "counted", "given", "exact"
"""Where the size in a DP-SGD plan comes from. Only a stored plan can be `EXACT`."""
BALANCED, SENSITIVE = "balanced operating point", "operating point for a sensitivity"
NO_GUARANTEE = "NOT PRIVATE. This model was trained without a guarantee, and can reveal its training images."
_SIZE_IS_PROTECTED = "is protected too"
_CALIBRATED = "The model's temperature and thresholds were set within this ε."
_SEVERAL_IMAGES = "A person with several images is protected less."


def of_a_model(
    budget: Budget, facts: set[str], pretrained: list[str], *, secure: bool = True, trust: Sequence[str] = ()
) -> str:
    """Under DP-SGD. `facts` holds the words below that are true of the run, and `trust` each `about_pooled_noise`."""
    if not secure:
        return "NOT PRIVATE. This model was trained with insecure_seed, so its noise can be predicted."
    has_patients = "patients" in facts
    units = "patients" if has_patients else "images"
    return _joined({
        "Training has not begun, and this is the plan.": "planned" not in facts,
        _claim("The model's weights", budget, has_patients): True,
        " ".join(trust): trust,
        "The roster changed during training, so the weakest of these guarantees holds.": len(trust) > 1,
        "The noise is to be pooled, so this will hold only if few enough sites collude.": "pooled" in facts
        and not trust,
        f"The number of {units} {_SIZE_IS_PROTECTED}, as the plan follows from a count with noise.": COUNTED in facts,
        f"The plan follows from a figure that was given in place of the true number of {units}.": GIVEN in facts,
        f"The number of {units}{' at each site' * ('sites' in facts)} is treated as public.": EXACT in facts,
        "The class names, image size, channels and intensity range are treated as public, and so are the training "
        "settings and the model's first weights, with all that they had learnt.": True,
        _about_inferred(facts): facts & SETTINGS.keys(),
        _about_pretrained(pretrained): pretrained,
        _CALIBRATED: facts & {BALANCED, SENSITIVE},
        "They count all classes equally, so its probabilities are those for equally common classes.": BALANCED in facts,
        "They aim at a sensitivity, which raises or lowers that class's probabilities.": SENSITIVE in facts,
        _SEVERAL_IMAGES: not has_patients,
        "The guarantee is for each site, and is weaker for a person who is at several.": "sites" in facts,
        "It does not cover the earlier training that this run went on from.": "earlier training" in facts,
        "Logged losses and metrics, and whatever was chosen by them, are not covered.": True,
    })  # fmt: skip


def of_a_release(facts: Mapping[str, Any]) -> str:
    """`facts` are those of its `release.json`."""
    if not facts["private"]:
        return "NOT PRIVATE. These images were made with insecure_seed, so their noise can be predicted."
    models, sites, pooled = facts.get("public_models", ()), facts["sites"], _about_a_release_s_noise(facts)
    pools = facts.get("public_pools", ())
    return _joined({
        _claim("These images", Budget(facts["epsilon"], facts["delta"]), facts["unit"] == "patient"): True,
        " ".join(["So is any model that is trained on them alone.", *pooled]): True,
        "Class names, image size, channels and intensity range are treated as public, and so are the generator and "
        "the embedder.": True,
        _about_inferred(facts["inferred"]): facts["inferred"],
        f"The images were made with {' and '.join(models)}. Those weights are treated as public, which holds only if "
        "they were not trained on the private images.": models,
        f"The images come from the pool {' and '.join(pools)}, whose pictures are treated as public. The guarantee "
        "does not cover those pictures.": pools,
        _about_the_parts(facts): "parts" in facts,
        _SEVERAL_IMAGES: facts["unit"] == "image",
        f"The guarantee is for each of {sites} sites, and is weaker for a person who is at several.": sites > 1,
    })  # fmt: skip


def of_a_model_on_a_release(of_the_release: str, pretrained: list[str]) -> str:
    return _joined({
        f"This model was trained on synthetic images alone. {of_the_release}": True,
        "Its training settings and first weights are treated as public, and whatever was chosen by scores on real "
        "images is not covered.": True,
        _about_pretrained(pretrained): pretrained,
    })  # fmt: skip


def about_opacus(steps: int, event: GaussianEvent) -> str:
    return (
        f"Opacus took {steps} steps with a noise multiplier of {event.noise_multiplier:.4g} and a sample rate of "
        f"{event.sampling_rate:.4g}. Noise and samples came from torch's generator, whose seed was secret but which is "
        "not cryptographic."
    )


def about_pooled_noise(sites: Sequence[str], colluding: int, budget: Budget, events: Tally) -> str:
    """Whom a guarantee with pooled noise trusts, and what is left of it if they fail."""
    honest = len(sites) - colluding

    def epsilon_with(left: int) -> str:
        factor = math.sqrt(left / honest)
        weaker = {replace(event, noise_multiplier=event.noise_multiplier * factor): n for event, n in events.items()}
        return rounded_up(epsilon_of(weaker, Budget(budget.epsilon / factor**2, budget.delta)))

    start = f"The noise was pooled among {len(sites)} sites: {', '.join(sites)}."
    if honest == 1:
        return f"{start} Each added all of it, so none need trust another."
    one_more = f"With one more, ε = {epsilon_with(honest - 1)}. " * (honest > 2)
    return (
        f"{start} The guarantee for a site's data trusts the other sites: it holds if at most {colluding} of them "
        f"collude, leave out their noise, or let their key or ledger be read. {one_more}Against all others together, "
        f"ε = {epsilon_with(1)}."
    )


def with_checksum(name: str, checksum: str) -> str:
    """How a statement names pretrained weights."""
    return f"{name} (SHA-256 {checksum})"


def protects_the_size(statement: str | None) -> bool:
    """Of a DP-SGD model, whose statement may have been stored by any release."""
    return _SIZE_IS_PROTECTED in (statement or "")


def is_calibrated(statement: str) -> bool:
    return _CALIBRATED in statement


def inferred_in_words(inferred: Collection[str]) -> str:
    """A sequence keeps its order, as a stored release has it."""
    names = inferred if isinstance(inferred, Sequence) else [name for name in SETTINGS if name in inferred]
    return ", ".join(SETTINGS[name] for name in names)


def notify_inferred(inferred: Collection[str]) -> None:
    if inferred:
        notify(
            f"Read off the private files, and treated as public: {inferred_in_words(inferred)}. "
            f"To avoid that, set {', '.join(name for name in SETTINGS if name in inferred)} yourself."
        )


def _joined(sentences: Mapping[str, Any]) -> str:
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _claim(subject: str, budget: Budget, has_patients: bool) -> str:
    return (
        f"{subject} are (ε = {budget.epsilon:g}, δ = {budget.delta:g})-differentially private with respect to adding "
        f"or removing {'all images of one patient' if has_patients else 'one image'}."
    )


def _about_inferred(inferred: Collection[str]) -> str:
    return f"Of these, the following were read off the private files: {inferred_in_words(inferred)}."


def _about_pretrained(names: list[str]) -> str:
    return (
        f"The model was built on the weights of {' and '.join(names)}, which are treated as public. That holds only if "
        "they were not trained on these images."
    )


def _about_a_release_s_noise(facts: Mapping[str, Any]) -> list[str]:
    if "pooled" in facts:
        budget, terms = Budget(facts["epsilon"], facts["delta"]), facts["pooled"]
        return [about_pooled_noise(terms["sites"], terms["colluding"], budget, whole_budget(budget))]
    return [f"For one part alone: {text}" for part in facts.get("parts", ()) for text in _about_a_release_s_noise(part)]


def _about_the_parts(facts: Mapping[str, Any]) -> str:
    if "parts" not in facts:
        return ""
    start, in_all = f"They combine {facts['releases']} releases", facts["if_in_all"]
    if not facts["disjoint"]:
        return f"{start}, and the guarantee holds even if those share their patients."
    return (
        f"{start} that were declared to share no patient, which was not checked. For one {facts['unit']} that is in "
        f"all of them, ε = {in_all['epsilon']:g} at δ = {in_all['delta']:g}."
    )
