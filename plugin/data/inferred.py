"""Settings that a guarantee treats as public, although they were read off the private files."""

from collections.abc import Collection, Sequence

from lightning_wgt.errors import notify

SETTINGS = {"classes": "the class names", "size": "the image size", "channels": "the number of channels"}


def inferred_in_words(inferred: Collection[str]) -> str:
    """A sequence keeps its order, so that a stored release's statement reads as it did when it was published."""
    names = inferred if isinstance(inferred, Sequence) else [name for name in SETTINGS if name in inferred]
    return ", ".join(SETTINGS[name] for name in names)


def notify_inferred(inferred: Collection[str]) -> None:
    if inferred:
        notify(
            f"Read off the private files, and treated as public: {inferred_in_words(inferred)}. "
            f"To avoid that, set {', '.join(name for name in SETTINGS if name in inferred)} yourself."
        )
