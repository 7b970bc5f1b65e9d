"""A run's private folder: its ledger, what identifies its source, and in the end its release."""

import hashlib
import json
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import Timeout

from lightning_wgt.data.images import (
    ImageSet,
    fingerprints_of,
    is_random,
    is_repeatable,
    label_keys,
    patients_of,
    provenance_of,
)
from lightning_wgt.data.objections import objections_to, require_fit_for_privacy
from lightning_wgt.data.options import OLD_READING
from lightning_wgt.data.readers.random_datasets import UNREPEATABLE
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import lock_at, make_folder, write_file
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.pooled_noise import NoisePool
from lightning_wgt.synthesis.generators.base import kept_tensor
from lightning_wgt.synthesis.release.release import MANIFEST, Release

FORMAT = 3
_SITES, _KEPT = "site[0-9]*", "kept"
_DIGESTS = {"source": "other images", "pool": "another pool", "pooled": "another roster, or another pooled="}
_READ_AS_BEFORE = (
    f"An earlier version began it, which read DICOM and repeated files otherwise. Set {OLD_READING}=1 in the "
    "environment to read them that way for this run."
)


def digest_of(images: ImageSet) -> str:
    """A hash that changes with any image, label or patient, but not with their order. It must not be published."""
    patients = patients_of(images)
    columns = [fingerprints_of(images), label_keys(images), *([] if patients is None else [patients])]
    table = np.stack(columns, axis=1)[np.lexsort(columns)]
    return hashlib.sha256(table.tobytes() + json.dumps([images.classes, images.image_shape]).encode()).hexdigest()


def cache_folder(root: Path, site: int | None = None) -> Path:
    """Sites that are tried out on one disk must not share a ledger, so each has a folder under `root`.

    A new run is refused if another has spent a budget under `root`, because their images may overlap.
    """
    folder = root if site is None else root / f"site{site}"
    others = [other for other in (root, *root.glob(_SITES)) if other != folder]
    if others and not has_begun(folder):
        for other in filter(_answers_in, others):
            raise UsageError(
                f"A budget was spent in {other}, and this run would spend a second one in {folder}. Open that run's "
                f"release with Release.load('{other / 'release'}'), give this site the rank and the sites= that it "
                "had, or choose another cache_dir, whose ε adds to the first."
            )
    return folder


def _is_in_use(folder: Path) -> bool:
    try:
        with lock_at(folder / "run.lock").acquire(timeout=0):
            return False
    except Timeout:
        return True


def ledger_id_in(folder: Path | None) -> str | None:
    return Ledger.copy_of(folder / "ledger.jsonl").identity if folder and (folder / "ledger.jsonl").exists() else None


def has_begun(folder: Path | None) -> bool:
    """Such a run goes on where a new one would be refused, as a refusal would only lose what it has spent."""
    return folder is not None and bool(_answers_in(folder) or (folder / "release" / MANIFEST).exists())


def _has_spent_nothing(folder: Path) -> bool:
    """Whether a run opened its ledger here and got no further, so that any settings may follow."""
    return (folder / "ledger.jsonl").exists() and not _answers_in(folder) and not (folder / "release").exists()


def _answers_in(folder: Path | None) -> int:
    return len(Ledger.copy_of(folder / "ledger.jsonl").entries) if folder and (folder / "ledger.jsonl").exists() else 0


class Cache:
    """With no folder, nothing is stored and every run is new."""

    def __init__(
        self, folder: Path | None, images: ImageSet, budget: Budget, settings: dict[str, Any], *, secure: bool
    ) -> None:
        self.seed = secrets.randbits(62)
        """Seeds the candidates, and never the noise. A resumed run's stored votes fit only the same candidates."""
        self.ledger_id = secrets.token_hex(8)
        """What a cohort knows this run by. In a folder that has a ledger, it is that one's."""
        self._format, self._images = FORMAT, images
        self._folder, self._budget, self._secure = folder, budget, secure
        self._identity = {"source": digest_of(images) if folder else "", **vars(budget), "secure": secure, **settings}
        self._earlier: dict[str, Any] = {}
        self._has_old_reading = provenance_of(images).old_reading
        self._gives_only_its_release = False

    @property
    def averages_patients(self) -> bool:
        """In format 1 a patient's m images weigh 1/m each. Its stored answers fit only a run that goes on that way."""
        return self._format == 1

    @property
    def has_earlier_plan(self) -> bool:
        """Format 3 brought other questions for pretrained networks and for multi-label images."""
        return self._format < 3

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not has_begun(self._folder):
            require_fit_for_privacy(self._images)
        if self._folder is None:
            yield
            return
        make_folder(self._folder, private=True)
        lock = lock_at(self._folder / "run.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notify(f"Another run is using {self._folder}. Waiting for its release.")
            lock.acquire()
        try:
            self._check_or_start(self._folder)
            yield
        finally:
            lock.release()

    def answers(self) -> int:
        """How many questions are answered. That follows from noisy answers alone, so peers may know it."""
        return _answers_in(self._folder)

    def require_no_duplicate_site(self) -> None:
        """Refuse if a running site on this disk has the same images. All sites must have opened their ledgers."""
        for file in self._folder.parent.glob(f"{_SITES}/run.json") if self._folder else ():
            same = json.loads(file.read_bytes())["run"]["source"] == self._identity["source"]
            if same and file.parent != self._folder and _is_in_use(file.parent):
                raise UsageError(
                    f"The sites in {self._folder} and {file.parent} hold the same images, which would vote twice. "
                    "With sites=True give each site one rank. For one site with several ranks, leave sites= out."
                )

    def release(self) -> Release | None:
        return Release.load(self._folder / "release") if self._folder and self._has_release() else None

    def _has_release(self) -> bool:
        return self._folder is not None and (self._folder / "release" / MANIFEST).exists()

    def ledger(self, pool: NoisePool | None = None) -> Ledger:
        opened = partial(Ledger, self._budget, secure=self._secure, identity=self.ledger_id, pool=pool)
        if self._folder is None:
            return opened()
        if self._gives_only_its_release:  # A cohort or a peer would be told the unit of today's reading.
            raise UsageError(f"The release in {self._folder} is of other records. {_READ_AS_BEFORE}")
        if _has_spent_nothing(self._folder):  # It keeps its id, under which a cohort may already have an entry.
            write_file(self._folder / "ledger.jsonl", opened().public_text().encode())
        ledger = opened(self._folder / "ledger.jsonl")
        stored = {"format": self._format, "seed": self.seed, "run": self._earlier | self._identity}
        stored |= {} if self._has_old_reading else {"old_reading": False}
        write_file(self._folder / "run.json", json.dumps(stored).encode())
        return ledger

    def store(self, release: Release) -> None:
        if self._folder is not None and not self._has_release():
            release.save(self._folder / "release")
            for file in (self._folder / _KEPT).glob(f"{self.seed} *.safetensors"):
                file.unlink()
            with suppress(OSError):  # It is missing, or holds files of the user's.
                (self._folder / _KEPT).rmdir()

    def kept(self, name: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Keep slow public work, so that a killed run need not repeat it."""
        if self._folder is None:
            return make()
        make_folder(self._folder / _KEPT)
        return kept_tensor(self._folder / _KEPT / f"{self.seed} {name}.safetensors", make)

    def require_same(self, name: str, value: Any) -> None:
        """Make `value` a part of what identifies the run, and refuse it if the budget was spent with another."""
        self._identity[name] = value = json.loads(json.dumps(value))
        if self._earlier.get(name, value) != value:
            change = _DIGESTS.get(name, f"{name}={self._earlier[name]!r}, not {value!r}")
            raise UsageError(
                f"The budget in {self._folder} was spent with {change}. Nothing was changed. Go back to that, or "
                "choose another folder for a new release, whose ε adds to this one's for the images that they share."
                + (self._why_the_images_may_differ() if name == "source" else "")
                + (f" {_READ_AS_BEFORE}" if name in ("source", "pool") and self._needs_the_old_reading(name) else "")
            )

    def _check_or_start(self, folder: Path) -> None:
        ledger = folder / "ledger.jsonl"
        self.ledger_id = ledger_id_in(folder) or self.ledger_id
        if _has_spent_nothing(folder) or not any(
            path.exists() for path in (folder / "run.json", ledger, folder / "release")
        ):
            return
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            self._format, self.seed, earlier = stored["format"], stored["seed"], stored["run"]
            ledger.stat()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"The cache {folder} is damaged ({error}), so what it spent is unknown. Restore it."
            ) from error
        if self._format > FORMAT:
            raise UsageError(f"The cache {folder} has format {self._format}. Upgrade lightning-wgt to use it.")
        self._earlier = {
            "pretrained": [],
            "pooled": None,
            "effort": None,
            **earlier,
        }  # An older cache was made without these.
        self._has_old_reading = stored.get("old_reading", True)
        if earlier["source"] != self._identity["source"] and self._has_release() and self._was_read_otherwise():
            self._identity["source"], self._gives_only_its_release = earlier["source"], True
        for name, value in list(self._identity.items()):
            self.require_same(name, value)

    def _needs_the_old_reading(self, name: str) -> bool:
        own = provenance_of(self._images)
        return self._has_old_reading and not own.old_reading and (name == "pool" or own.as_read_before is not None)

    def _was_read_otherwise(self) -> bool:
        """Whether the budget was spent on these very files, as an earlier version read them."""
        if not self._needs_the_old_reading("source") or (read := provenance_of(self._images).as_read_before) is None:
            return False
        with warnings.catch_warnings(action="ignore"):
            before = read()
        if is_same := digest_of(before) == self._earlier["source"]:
            repeats = objections_to(before).get("repeats", "")
            notify(
                f"The release in {self._folder} is of these files as an earlier version read them. {repeats}".strip()
            )
        return is_same

    def _why_the_images_may_differ(self) -> str:
        if not is_repeatable(self._images):
            return f" {UNREPEATABLE}"
        if is_random(self._images) and self._format == 1:
            return (
                " An earlier version of lightning-wgt read this Dataset's random transform under the global seed. If "
                "that seed is known, what it released does not have its stated ε."
            )
        return ""
