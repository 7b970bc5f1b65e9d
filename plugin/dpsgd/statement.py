"""A DP-SGD run's guarantee, in words."""

from collections.abc import Sequence
from typing import Any

from lightning_wgt.data.inferred import SETTINGS, inferred_in_words
from lightning_wgt.privacy.events import Budget


def in_words(
    budget: Budget, facts: set[str], pretrained: list[str], *, secure: bool = True, trust: Sequence[str] = ()
) -> str:
    """`facts` holds the words below that are true of the run. `trust` has the assumption of each pool of noise."""
    if not secure:
        return "NOT PRIVATE. This model was trained with insecure_seed, so its noise can be predicted."
    unit, counted = ("all images of one patient", "patients") if "patients" in facts else ("one image", "images")
    sentences = {
        "Training has not begun, and this is the plan.": "planned" not in facts,
        f"The model's weights are (ε = {budget.epsilon:g}, δ = {budget.delta:g})-differentially private with respect "
        f"to adding or removing {unit}.": True,
        " ".join(trust): bool(trust),
        "The roster changed during training, so the weakest of these guarantees holds.": len(trust) > 1,
        "The noise is to be pooled, so this will hold only if few enough sites collude.": "pooled" in facts
        and not trust,
        f"The number of {counted}{' at each site' * bool(trust)}, the class names, image size, channels and "
        "intensity range are treated as public, and so are the model's first weights and the training settings.": True,
        f"Of these, the following were read off the private files: {inferred_in_words(facts)}.": bool(
            facts & SETTINGS.keys()
        ),
        about_pretrained(pretrained): bool(pretrained),
        "A person with several images is protected less.": "patients" not in facts,
        "The guarantee is for each site, and is weaker for a person who is at several.": "sites" in facts,
        "It does not cover the earlier training that this run went on from.": "earlier training" in facts,
        "Logged losses and metrics, and whatever was chosen by them, are not covered.": True,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def about_pretrained(names: list[str]) -> str:
    return (
        f"The model was built on the weights of {' and '.join(names)}, which are treated as public. That holds only if "
        "they were not trained on these images."
    )


def pretrained_in(module: Any) -> list[str]:
    """The backbones of this package say which weights they started from."""
    return [layer.public_weights for layer in module.modules() if hasattr(layer, "public_weights")]
