"""The train, validation and test images of a private source."""

from dataclasses import dataclass, field, replace

from lightning_wgt.data import hygiene
from lightning_wgt.data.images import ImageSet, one_for_each_patient, patients_of, provenance_of, with_provenance
from lightning_wgt.data.objections import objections_to, with_objections
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out, hold_out_with
from lightning_wgt.data.readers.catalog import Catalog
from lightning_wgt.data.reading import PatientNames, Reader, Source, require_classes
from lightning_wgt.data.subgroups import Subgroups
from lightning_wgt.errors import UsageError, notify

# A source's own split is too small to replace the hold-out if it has at most one record for every 20 training
# records, and at most 2.
_TRAINING_RECORDS_FOR_EACH, _MOST_IN_A_TINY_SPLIT = 20, 2
_TOO_FEW_TO_MEASURE = 10


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet
    test: ImageSet
    findings: hygiene.Findings = field(default_factory=dict)
    """About the splits as they were read, before anything was dropped or moved."""
    outsiders: ImageSet | None = None
    """Images that only chance kept out of `train`. A membership attack is fair against these alone."""
    test_is_held_out: bool = False
    """Whether `test` was taken from the training images."""
    subgroups: Subgroups = field(default_factory=dict)
    """Of the `test` images. Whoever changes those must drop these."""

    @classmethod
    def read(
        cls,
        source: Source | Catalog,
        options: ReadOptions,
        val_fraction: float,
        test_fraction: float,
        groups: PatientNames | None = None,
        insecure_seed: int | None = None,
        *,
        strict: bool = False,
    ) -> "Splits":
        """Use the source's own splits, and hold out from its training images any that it lacks.

        Overlaps stay, whatever the options say, until `without_overlaps` drops them. A caller that goes by
        `test_is_held_out` must be `strict`, which refuses every source where one record would decide it.
        """
        reader = Reader(source, options, insecure_seed=insecure_seed)
        train = listed = _with_known_patients(reader.read("train", groups))
        if options.labelled:
            require_classes(train)
        held, by_chance = {}, {}
        for split, fraction in (("test", test_fraction), ("val", val_fraction)):
            if split not in reader.splits:
                train, held[split] = hold_out(train, fraction, split)
                by_chance[split] = held[split]
                continue
            held[split] = _with_known_patients(reader.read(split))
            if held[split].image_shape != train.image_shape:
                raise UsageError(
                    f"The {split} images of {reader.name} have the shape {held[split].image_shape} and the train "
                    f"images {train.image_shape}. Give them one form with size= and channels= (--size, --channels)."
                )
            # The training images bear out the settings for all splits, but bad pixels in any split waste a budget.
            found = objections_to(held[split])
            train = with_objections(
                train, {name: found[name] for name in ("intensity_range", "frames") if name in found}
            )
            held[split] = with_provenance(held[split], provenance_of(train))
            if _joins_the_hold_out(
                reader.name, split, held[split], listed, fraction, strict=strict and split == "test"
            ):
                by_chance[split] = hold_out(train, fraction, split)[1]
                train, held[split] = hold_out_with(train, held[split], fraction, split)
        if not len(train):
            raise UsageError(f"{reader.name} has no images left for training after the hold-outs. Add images.")
        findings = hygiene.examine({"train": train, **held}, reader.catalog.cells)
        if not options.drop_overlaps:
            # A manifest's reader has named the patients that it lists in two splits.
            for kind in ("images", "patients") if options.patients or reader.patients.train_has_ids else ("images",):
                for pair, count in findings[f"{kind}_in_two_splits"].items():
                    notify(f"{count:,} {kind} of {reader.name} are in both {pair}. {hygiene.CURE} drops them.")
        outsiders = next(filter(len, by_chance.values()), None)
        return cls(train, held["val"], held["test"], findings, outsiders, "test" in by_chance)

    def without_overlaps(self) -> "Splits":
        """Training loses only its own repeats, so what is held out has no say in it and the guarantee stands.

        This must be the last step. A split that was judged by its size afterwards would depend on the training images.
        """
        test, val = (
            hygiene.without_overlap(self.test, self.train),
            hygiene.without_overlap(self.val, self.train, self.test),
        )
        kept = replace(self, train=hygiene.without_repeats(self.train), val=val, test=test)
        if self.outsiders is not None:
            kept = replace(kept, outsiders=hygiene.without_overlap(self.outsiders, self.train))
        dropped = {name: len(getattr(self, name)) - len(getattr(kept, name)) for name in ("train", "val", "test")}
        if any(dropped.values()):
            listing = ", ".join(f"{count:,} {name}" for name, count in dropped.items() if count)
            notify(f"Dropped as repeats or overlaps: {listing} images.")
        return replace(kept, findings=self.findings | {"dropped": {name: n for name, n in dropped.items() if n}})


def _with_known_patients(images: ImageSet) -> ImageSet:
    """A hold-out must keep patients whole, with or without a guarantee."""
    if doubt := objections_to(images).get("patients"):
        raise UsageError(doubt)
    return images


def _joins_the_hold_out(
    name: str, split: str, own: ImageSet, train: ImageSet, fraction: float, *, strict: bool
) -> bool:
    """Whether the source's `own` split is so tiny that training images are held out in addition to it.

    Adding one record could take a split across any threshold, and would then move many other records into training.
    So a split whose size is the threshold itself is refused, unless a hold-out would take nothing or leave nothing.
    Two accepted sources that differ by one image or patient then place all other records alike.
    """
    count = len(one_for_each_patient(own))
    threshold = min(len(one_for_each_patient(train)) // _TRAINING_RECORDS_FOR_EACH, _MOST_IN_A_TINY_SPLIT) + 1
    unit = "image" if patients_of(own) is None else "patient"
    size = f"The {split} split of {name} has only {count} {unit}{'s' * (count > 1)}"
    if count == threshold and (strict or all(map(len, hold_out(train, fraction, split)))):
        raise UsageError(
            f"{size}, so one {unit} would decide whether others are held out. Add to that split, or move it to train "
            f"to get a hold-out. In Python, a data module keeps it as it is with {split}_fraction=0."
        )
    if fraction and count < threshold:
        notify(f"{size}, so {100 * fraction:g}% of the training {unit}s are held out as well.")
        return True
    if count < _TOO_FEW_TO_MEASURE:
        notify(f"{size}, which is too few to measure anything.")
    return False
