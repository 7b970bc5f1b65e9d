"""The search for copies and the summary to sign, for a release that is made without a comparison."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.audit import verdicts
from lightning_wgt.audit.copies import audit_in_all_views, audit_without_held_out
from lightning_wgt.comparison.out_folder import RESULTS, SUMMARY
from lightning_wgt.comparison.report import findings, summary
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pictures import as_png, contact_sheet
from lightning_wgt.data.reading import require_apart
from lightning_wgt.data.release_files import IMAGES
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.release.release import Release, facts_of, files_of
from lightning_wgt.synthesis.spaces.networks import PublicNetwork
from lightning_wgt.synthesis.synthesize import held_out_splits

FORMAT = 1
_PAIRS = "closest-pairs.png"


class Review:
    """Creating it reads the held-out images and spends nothing. What it writes is private, and lies beside `out`."""

    clearance: findings.Clearance
    verdict: str

    def __init__(
        self, out: Path, source: str, options: ReadOptions, job: Job, private: ImageSet, study: str | None = None
    ) -> None:
        self._study = study
        self._name, self._job, self._private = out.resolve().name, job, private
        self.folder = out.resolve().with_name(f"{self._name}.private-review")
        require_apart(self.folder, source, options)
        others = held_out_splits(source, options, job, private)
        self._held_out = next((images for images in others if len(images) > 1), None)
        make_folder(self.folder, private=True)

    def __call__(self, release: Release) -> None:
        if self._held_out is None:
            found, pairs = audit_without_held_out(release, self._private)
        else:
            device, first = self._job.device or torch.device("cpu"), self._job.method.pretrained[:1]
            network = PublicNetwork(first[0], release.image_shape, device) if first else None
            found, pairs = audit_in_all_views(release, self._private, self._held_out, network)
        self.verdict = verdicts.of_copies({"release": found})
        unknown = verdicts.COULD_NOT_TELL
        self.clearance = findings.clearance_of(findings.Verdicts(unknown, unknown, self.verdict))
        results = json.dumps({"format": FORMAT, "copies": self.verdict, "release": found}, indent=1).encode()
        checksums = {IMAGES: hashlib.sha256(files_of(release)[IMAGES]).hexdigest()}
        account: Any = self._job.cohort
        page = summary.render_for_a_release(
            facts_of(release),
            summary.Output(self._name, "Synthetic images", release.epsilon, self.clearance, checksums),
            account and {"spent": account.spent, "epsilon": account.epsilon, "delta": account.delta},
            self._study,
            results_checksum=hashlib.sha256(results).hexdigest(),
            verdict=self.verdict, meaning=findings.MEANINGS[self.verdict], found=found, pairs=_PAIRS,
        )  # fmt: skip
        write_file(self.folder / RESULTS, results)
        write_file(self.folder / SUMMARY, page.encode(errors="replace"))
        # The folder lies beside one that is published, so it holds private images only if someone must look at them.
        (self.folder / _PAIRS).unlink(missing_ok=True)
        if self.verdict != verdicts.NO_LEAK_FOUND:
            write_file(self.folder / _PAIRS, as_png(contact_sheet(pairs)))
