"""Running a `Job`: in one process, over the ranks of a `Group`, or among a roster's sites.

Rank 0 runs the loop, and all end with the same release. As sites, each rank has images and a ledger of its own, and
answers every query with noise of its own. Otherwise only rank 0 has images, and the others help with the public work.
"""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from lightning_wgt.data.images import ImageSet
from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Group
from lightning_wgt.peers.roster import Roster
from lightning_wgt.peers.site_group import terms_of
from lightning_wgt.privacy.cohort import run_among
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.pooled_noise import NoisePool
from lightning_wgt.synthesis.private.job import Facts, Job
from lightning_wgt.synthesis.private.site import Site
from lightning_wgt.synthesis.private.workers import SharedCandidates, Worker
from lightning_wgt.synthesis.release.release import Release, facts_of, files_of, ledger_of, release_in


def run_alone(
    job: Job, images: ImageSet, folder: Path | None, before_spending: Callable[[], None] = lambda: None
) -> Release:
    """If `folder` already holds the release, nothing is spent."""
    site = Site(job, images, folder)
    with site.cache.locked():
        release = site.cache.release()
        if release is None:
            before_spending()
            candidates = job.candidates_for(facts := site.public_facts())
            release = site.evolve(candidates, site.voters(candidates).answer, [facts])
            site.cache.store(release)
        elif job.cohort is not None:
            site.ledger()  # The release may have been made without the cohort, and must count in it.
        return release


def run_as_site(job: Job, sites: Group, read: Callable[[], tuple[ImageSet, Path]]) -> Release:
    """Collective. `read` gives this site's images and cache folder."""
    return run_together(job, sites, read, as_sites=True, across_hosts=True)


def run_together(
    job: Job, group: Group, read: Callable[[], tuple[ImageSet, Path]], *, as_sites: bool, across_hosts: bool
) -> Release:
    """Collective. `read` gives this rank's images and cache folder, and is called only on the ranks that vote."""
    sites = group.size if as_sites else 1
    private = as_sites or across_hosts  # An error may name a private file, so its text must not reach another host.
    _require_same_settings(job, group)
    pool = group.pool(_agreed(job)) if job.pooled else None
    with ExitStack() as stack:
        site = release = own = None
        with group.failing_together(private=private):
            if group.rank < sites:
                site = Site(job, *read(), sites, pool)
                stack.enter_context(site.cache.locked())
                release = site.cache.release()
                progress = {"done": release is not None, "answers": site.cache.answers(), "run": site.cache.ledger_id}
                own = site.public_facts() | progress
        facts = group.all_gather(own)[:sites]
        _require_same_form(facts)
        if not facts[0]["done"]:
            _require_same_progress(facts)
            release = _evolve(job, group, site, facts, private=private)
        release = shared(release, group)
        with group.failing_together(private=private):
            if site is not None and group.fingerprints:
                _require_stated(site.guarantee(facts), release, group)
            if site is not None:
                # Without a ledger beside it, the next run would take the release for a damaged cache.
                ledger = site.ledger(group.rank, _run_of(group, facts))
                if group.rank:
                    release = site.cache.release() or _restated(release, site.guarantee(facts), ledger, facts[0]["run"])
                site.cache.store(release)
        return release


def reopen(job: Job, roster: Roster, rank: int, images: ImageSet, folder: Path) -> Release:
    """The release that the roster's sites have finished, from this site's cache and without the others."""
    pool = NoisePool(terms_of(roster, _agreed(job)), None) if job.pooled else None
    site = Site(job, images, folder, len(roster.cards), pool)
    with site.cache.locked():
        release = site.cache.release()
        assert release is not None
        run = json.loads(ledger_of(release).partition("\n")[0])["id"]
        site.ledger(rank, run_among(run, roster.fingerprints))  # It must count in a cohort.
        return release


def _run_of(group: Group, facts: list[Facts]) -> str:
    return run_among(str(facts[0]["run"]), group.fingerprints)


def _require_stated(guarantee: Facts, release: Release, group: Group) -> None:
    """The first site writes the release, and another one must not publish a guarantee that is not its own."""
    for name in sorted({*guarantee, "pooled", "parts"} - {"inferred"}):
        if facts_of(release).get(name) != guarantee.get(name):
            raise UsageError(f"The release from {group.name_of(0)} misstates its guarantee ({name}), and was not kept.")


def _restated(release: Release, guarantee: Facts, ledger: Ledger, run: str) -> Release:
    """The first site's images, with what this site's own records say of them.

    The ledger has the first site's id, by which the sites' copies are known to be one release.
    """
    if not re.fullmatch("[0-9a-f]{16}", str(run)):
        raise UsageError(f"{run!r}, from the first site, is not the id of a ledger. The release was not kept.")
    return Release(release, release.rounds, facts_of(release) | guarantee, ledger.public_text(identity=run))


def _agreed(job: Job) -> dict[str, Any]:
    return {"method": "Private Evolution", **vars(job.budget), "secure": job.insecure_seed is None}


def shared(release: Release | None, group: Group) -> Release:
    """Collective. Rank 0's release, on every rank."""
    names = group.broadcast(list(files := files_of(release) if release and group.rank == 0 else {}))
    return release_in({name: group.broadcast_bytes(files.get(name, b"")) for name in names}, "from rank 0")


def _evolve(job: Job, group: Group, site: Site | None, facts: list[Facts], *, private: bool) -> Release | None:
    """Collective. Only rank 0 gets the release."""
    with group.failing_together(private=private):
        candidates = job.candidates_for(facts[0])
        voters = None if site is None else site.voters(candidates, group.rank, _run_of(group, facts))
    # One site may load a model by its name and another from a folder, so only the checksums must agree.
    checksums = [named.rpartition(" ")[2] for named in [*candidates.public_models, *candidates.public_pools]]
    if any(theirs != checksums for theirs in group.all_gather(checksums)):
        raise UsageError(
            "The ranks loaded different weights for a public model, or different pools. Give them all the same files."
        )
    if len(facts) > 1 and site is not None:
        with group.failing_together(private=True):
            site.cache.require_no_duplicate_site()
    worker = Worker(group, candidates, voters, pooled=job.pooled)
    # Several sites answer through `Worker`, which keeps an error that names a private file from the peers. A single
    # site's voters are called directly, so their errors arrive here whole and must be withheld from other hosts.
    # The same holds for a pooled total.
    with group.failing_together(private=private and (len(facts) == 1 or job.pooled)):
        if site is None or voters is None or group.rank:
            worker.serve()
            return None
        with closing(worker):
            shared = SharedCandidates(candidates, worker, job.method, among_sites=len(facts) > 1)
            return site.evolve(shared, worker.ask_all_sites if len(facts) > 1 else voters.answer, facts)


def _require_same_settings(job: Job, group: Group) -> None:
    own = {
        **vars(job.budget),
        "pooled": job.pooled,
        "having an insecure_seed": job.insecure_seed is not None,
    }
    group.require_same("settings for Private Evolution", own | job.method.public_description())


def _require_same_form(sites: list[Facts]) -> None:
    if len(tasks := {str(site["task"]) for site in sites}) > 1:
        raise UsageError(
            f"The sites read their images for {' and for '.join(sorted(tasks))}. Give all the same multilabel=, task= "
            "and classes=."
        )
    if len(ranges := {str(site["intensity_range"]) for site in sites}) > 1:
        raise UsageError(f"The sites have different settings: intensity_range= is {' and '.join(sorted(ranges))}.")
    for rank, site in enumerate(sites):
        if (site["classes"], site["shape"]) != (sites[0]["classes"], sites[0]["shape"]):
            raise UsageError(
                f"Rank {rank} has the classes {site['classes']} and the shape {site['shape']}, but rank 0 has "
                f"{sites[0]['classes']} and {sites[0]['shape']}. Give all sites the same classes=, size= and channels=."
            )


def _require_same_progress(sites: list[Facts]) -> None:
    """A killed run can leave a site one answer behind. One that is further behind would spend its budget twice."""
    answers = [site["answers"] for site in sites]
    has_begun = any(answers) or any(site["done"] for site in sites)
    if max(answers) - min(answers) > 1 or (has_begun and not min(answers)):
        raise UsageError(
            f"The sites' ledgers hold {answers} answers, so rank {answers.index(min(answers))} has lost its cache or "
            "failed at its first answer. Going on could spend its budget again. Restore that cache, or give all "
            "sites a new cache_dir, whose ε adds to what was spent."
        )
