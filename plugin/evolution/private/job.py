"""One run of Private Evolution, from private images and their cache to a release."""

from collections.abc import Callable
from pathlib import Path

from lightning_wgt.data.images import ImageSet
from lightning_wgt.evolution.private import ranks
from lightning_wgt.evolution.private.site import Settings, Site
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.sites.site_group import SiteGroup


class Job(Settings):
    """The way in to Private Evolution: for one process, for the ranks of a `Group`, or for a roster's sites."""

    def run(self, images: ImageSet, folder: Path | None, before_spending: Callable[[], None] = lambda: None) -> Release:
        """If `folder` already holds the release, nothing is spent."""
        site = Site(self, images, folder)
        with site.cache.locked():
            release = site.cache.release()
            if release is None:
                before_spending()
                candidates = self.candidates_for(facts := site.public_facts())
                release = site.evolve(candidates, site.voters(candidates).answer, [facts])
                site.cache.store(release)
            elif self.cohort is not None:
                site.ledger()  # The release may have been made without the cohort, and must count in it.
            return release

    def run_as_site(self, sites: SiteGroup, read: Callable[[], tuple[ImageSet, Path]]) -> Release:
        """Collective. `read` gives this site's images and cache folder."""
        return self.run_together(sites, read, as_sites=True, across_hosts=True)

    run_together = ranks.run_together
    reopen = ranks.reopen
