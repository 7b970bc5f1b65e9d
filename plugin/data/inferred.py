"""Settings that a guarantee treats as public, although they were read off the private files."""

from collections.abc import Collection

from lightning_wgt.errors import notify

SETTINGS = {"classes": "the class names", "size": "the image size", "channels": "the number of channels"}


def inferred_in_words(inferred: Collection[str]) -> str:
    return ", ".join(words for name, words in SETTINGS.items() if name in inferred)


def notify_inferred(inferred: Collection[str]) -> None:
    if inferred:
        notify(
            f"Read off the private files, and treated as public: {inferred_in_words(inferred)}. "
            f"To avoid that, set {', '.join(name for name in SETTINGS if name in inferred)} yourself."
        )
