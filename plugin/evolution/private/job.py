"""One run of Private Evolution, from private images and their cache to a release."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.common.randomness import seeded
from lightning_wgt.common.replacing import replaced
from lightning_wgt.data.images import ImageSet, groups_of, inferred_settings
from lightning_wgt.data.inferred import notify_inferred
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.candidates import CandidateSource
from lightning_wgt.evolution.generators import Glyphs, Pool, Warp
from lightning_wgt.evolution.loop import evolve
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.noisy_queries import NoisyQueries
from lightning_wgt.evolution.private.cache import Cache, digest_of
from lightning_wgt.evolution.private.team import Team
from lightning_wgt.evolution.private.voters import Voters
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.sites.group import Group


@dataclass(frozen=True)
class Job:
    budget: Budget
    method: Method
    insecure_seed: int | None = None
    device: torch.device | None = None

    def run(self, images: ImageSet, folder: Path | None, before_spending: Callable[[], None] = lambda: None) -> Release:
        cache = self._cache(images, folder, sites=1)
        with cache.locked():
            release = cache.release()
            if release is None:
                before_spending()
                workshop, ledger = self._workshop(images.classes, images.image_shape), cache.ledger()
                voters = self._voters(images, workshop, cache, ledger, rank=0)
                release = self._evolve(workshop, voters.answer, cache, ledger, [_public_facts(images)])
                cache.store(release)
            return release

    def run_together(
        self, group: Group, read: Callable[[], tuple[ImageSet, Path]], *, as_sites: bool, across_hosts: bool
    ) -> Release:
        """Collective. `read` gives this rank's images and cache folder, and is called only where there are voters."""
        rank, sites = group.rank, group.size if as_sites else 1
        private = as_sites or across_hosts  # An error may name a private file.
        with ExitStack() as stack:
            images = cache = release = own = None
            with group.failing_together(private=private):
                if as_sites or rank == 0:
                    images, folder = read()
                    cache = self._cache(images, folder, sites)
                    stack.enter_context(cache.locked())
                    release = cache.release()
                    own = _public_facts(images) | {"done": release is not None, "answers": cache.answers()}
            facts = group.gather(own)[:sites]
            _require_same_form(facts)
            self._require_same_job(group)
            if not facts[0]["done"]:
                _require_same_progress(facts)
                release = self._evolve_together(group, images, cache, facts, private=private)
            names = group.broadcast(list(files := release._files() if release and rank == 0 else {}))
            release = Release._from_files(
                {name: group.broadcast_bytes(files.get(name, b"")) for name in names}, "from rank 0"
            )
            if cache is not None:
                cache.ledger()  # A site that only received the release must still know what it is.
                cache.store(release)
            return release

    def _evolve_together(
        self, group: Group, images: ImageSet | None, cache: Cache | None, facts: list[dict[str, Any]], *, private: bool
    ) -> Release | None:
        with group.failing_together(private=private):
            workshop = self._workshop(facts[0]["classes"], facts[0]["shape"])
            ledger = None if cache is None else cache.ledger()
            voters = None
            if images is not None and cache is not None and ledger is not None:
                voters = self._voters(images, workshop, cache, ledger, group.rank)
        if len(facts) > 1 and cache is not None:
            with group.failing_together(private=True):
                cache.require_no_twin()
        team = Team(group, workshop, voters)
        release = None
        # The team keeps a site's errors to itself, but a shared source answers past the team.
        with group.failing_together(private=private and len(facts) == 1), ExitStack() as stack:
            if voters is None or cache is None or ledger is None or group.rank:
                team.serve()
            else:
                stack.callback(team.dismiss)
                for task in self._tasks_to_share() if len(facts) == 1 else ():
                    stack.enter_context(replaced(workshop, task, getattr(team, task)))
                release = self._evolve(workshop, team.answer if len(facts) > 1 else voters.answer, cache, ledger, facts)
        return release

    def _tasks_to_share(self) -> list[str]:
        """Sending images costs more than the built-in warps and transforms do."""
        tasks = [] if type(self.method.generator) in (Warp, Glyphs) else ["random", "vary"]
        return tasks + ([] if self.method.embedder in ("dct", "pixels") else ["embed"])

    def _require_same_job(self, group: Group) -> None:
        jobs = group.gather([vars(self.budget), self.method.public_description(), self.insecure_seed is None])
        if any(job != jobs[0] for job in jobs):
            raise UsageError(f"The ranks have different settings for Private Evolution: {jobs}. Give them the same.")

    def _cache(self, images: ImageSet, folder: Path | None, sites: int) -> Cache:
        settings = self.method.cache_key() | {"sites": sites}
        if folder is not None and isinstance(self.method.generator, Pool):
            with seeded(0):  # As the workshop reads it, should it have random transforms.
                settings["pool"] = digest_of(self.method.generator._read(images.image_shape))
        cache = Cache(folder, images, self.budget, settings, secure=self.insecure_seed is None)
        cache.seed = cache.seed if self.insecure_seed is None else self.insecure_seed
        return cache

    def _workshop(self, classes: Sequence[str], shape: tuple[int, int, int]) -> CandidateSource:
        with seeded(0):
            workshop = CandidateSource(
                self.method.generator, self.method.embedder, classes, shape, self.device or torch.device("cpu")
            )
            workshop.rehearse(guided=self.method.votes == "guided")
        return workshop

    def _voters(self, images: ImageSet, workshop: CandidateSource, cache: Cache, ledger: Ledger, rank: int) -> Voters:
        if isinstance(self.method.generator, Pool):
            self.method.generator._require_none_of(images)
        notify_inferred(inferred_settings(images))
        if self.insecure_seed is not None:
            notify("With insecure_seed the noise can be predicted, so this release is not private.")
        noise = NoiseSource(None if self.insecure_seed is None else self.insecure_seed + 7919 * rank)
        return Voters(images, workshop.view_named, ledger, noise, average_patients=cache.averages_patients)

    def _evolve(
        self, workshop: CandidateSource, answer: Any, cache: Cache, ledger: Ledger, sites: list[dict[str, Any]]
    ) -> Release:
        clips_patients = any(site["grouped"] for site in sites) and not cache.averages_patients
        polls = NoisyQueries(answer, self.budget, self.method.noise, len(workshop.classes), len(sites), clips_patients)
        with seeded(cache.seed), torch.no_grad():
            outcome = evolve(self.method, workshop, polls)
        facts = {
            **vars(self.budget),
            "private": ledger.secure,
            "unit": "patient" if all(site["grouped"] for site in sites) else "image",
            "sites": len(sites),
            "inferred": sorted({name for site in sites for name in site["inferred"]}),
            "method": self.method.public_description(),
            "plan": outcome.plan,
        }
        return Release(outcome.images, outcome.rounds, facts, ledger.public_text())


def _public_facts(images: ImageSet) -> dict[str, Any]:
    grouped = groups_of(images) is not None
    return {
        "classes": images.classes,
        "shape": images.image_shape,
        "inferred": inferred_settings(images),
        "grouped": grouped,
    }


def _require_same_form(sites: list[dict[str, Any]]) -> None:
    for rank, site in enumerate(sites):
        if (site["classes"], site["shape"]) != (sites[0]["classes"], sites[0]["shape"]):
            raise UsageError(
                f"Rank {rank} has the classes {site['classes']} and the shape {site['shape']}, but rank 0 has "
                f"{sites[0]['classes']} and {sites[0]['shape']}. Give all sites the same classes=, size= and channels=."
            )


def _require_same_progress(sites: list[dict[str, Any]]) -> None:
    """A kill can part the sites by one answer. A site that is further behind would answer a second time."""
    answers = [site["answers"] for site in sites]
    has_begun = any(answers) or any(site["done"] for site in sites)
    if max(answers) - min(answers) > 1 or (has_begun and not min(answers)):
        raise UsageError(
            f"The sites' ledgers hold {answers} answers, so rank {answers.index(min(answers))} has lost its cache or "
            "failed at its first answer. Going on could spend its budget again. Restore that cache, or give all "
            "sites a new cache_dir, whose ε adds to what was spent."
        )
