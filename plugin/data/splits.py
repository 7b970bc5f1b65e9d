"""The train, validation and test images of a private source."""

from dataclasses import dataclass

from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.reading import Groups, Reader, Source, require_classes
from lightning_wgt.errors import UsageError


def check_fraction(name: str, fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, not {fraction!r}.")


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet
    test: ImageSet

    @classmethod
    def read(
        cls,
        source: Source,
        options: ReadOptions,
        val_fraction: float,
        test_fraction: float,
        groups: Groups | None = None,
    ) -> "Splits":
        """Use the source's own splits, and hold out from its training images any that it lacks."""
        reader = Reader(source, options)
        train = reader.read("train", groups)
        if options.labelled:
            require_classes(train)
        held = {}
        for split, fraction in (("test", test_fraction), ("val", val_fraction)):
            if split not in reader.splits:
                train, held[split] = hold_out(train, fraction, split)
                continue
            held[split] = reader.read(split)
            if held[split].image_shape != train.image_shape:
                raise UsageError(
                    f"The {split} images of {reader.name} have the shape {held[split].image_shape} and the train "
                    f"images {train.image_shape}. Give them one form with size= and channels= (--size, --channels)."
                )
        if not len(train):
            raise UsageError(f"{reader.name} has no images left for training after the hold-outs. Add images.")
        return cls(train, held["val"], held["test"])
