"""`Sites`, and the connection that a site keeps to the others while they work on one thing."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import TypeVar

from lightning_wgt.errors import PeerError, UsageError
from lightning_wgt.peers.group import Group, SingleProcess, SiteRestarted, told_to_peers
from lightning_wgt.peers.identity import Identity
from lightning_wgt.peers.roster import Roster, host_and_port
from lightning_wgt.peers.site_group import SiteGroup, led_by_first
from lightning_wgt.peers.tls.group import LinkedGroup
from lightning_wgt.peers.tls.mailboxes import Mailboxes

_Result = TypeVar("_Result")


class Sites:
    """The institutions that train together over encrypted links, and which of them this one is.

    Give it to `WGTStrategy(sites=...)` or `PEDataModule(sites=...)`. The links are open only while those work.

    Args:
        roster: The file from `lightning-wgt site roster`, which is the same at every site.
        identity: This site's folder from `lightning-wgt site init`.
        listen: HOST:PORT to listen at, if a router forwards the roster's address to this machine.
        timeout: The longest wait for another site. By default there is no limit.
        accept_new_roster: Go on from a checkpoint that was made under another roster, as when a site has left.

    Attributes:
        name: This site's name.
        names: The names of all sites, in the order of their ranks.

    WGT numbers the sites from 0, in the alphabetical order of their names. Two sites without an address have no link,
    and one that has an address relays between them. A roster holds at most 256 sites, and a message at most 1 GiB.
    Progress goes to the logger `lightning_wgt.sites`.

    When a site is started again, all go back to a checkpoint. To callbacks that looks like a failed fit and then a
    resumed one, and state that is in no checkpoint is not put back. In a script with several fits, a restart during a
    later one ends all sites. Hyper-parameters that are not plain data need `fit(..., weights_only=False)`.
    """

    def __init__(
        self,
        roster: str | os.PathLike[str],
        identity: str | os.PathLike[str],
        *,
        listen: str | None = None,
        timeout: timedelta | None = None,
        accept_new_roster: bool = False,
    ) -> None:
        if not all(isinstance(path, str | os.PathLike) for path in (roster, identity)):
            raise UsageError("Sites takes the path of the roster's file, and that of this site's identity folder.")
        if timeout is not None and (not isinstance(timeout, timedelta) or timeout <= timedelta(0)):
            raise UsageError(f"timeout must be a positive timedelta, such as timedelta(hours=1), not {timeout!r}.")
        if listen is not None:
            host_and_port(listen)
        # The key is read anew for each connection, so that no copy or pickle of this object holds it.
        self._roster, self._folder = Roster.load(Path(roster).expanduser()), Path(identity).expanduser().absolute()
        self._listen, self._timeout, self.accept_new_roster = listen, timeout, accept_new_roster
        self.finished_fits = 0
        self.name, self.names = identity_of(self).card.name, self._roster.names

    def __repr__(self) -> str:
        return f"Sites({self.name!r} among {self.names})"


def identity_of(sites: Sites) -> Identity:
    return Identity.load(sites._folder, sites._roster)


def roster_of(sites: Sites) -> Roster:
    return sites._roster


def together(sites: Sites, purpose: str, work: Callable[[SiteGroup], _Result]) -> _Result:
    """Call `work` at all sites. After a site's restart it is called again, so it must be able to resume."""
    with Connection(sites, purpose) as connection:
        while True:
            with suppress(SiteRestarted):
                return work(connection.join(SingleProcess()))


class Connection:
    """The links of one site for one `purpose`, which names it to the peers. They open at the first `join`."""

    def __init__(self, sites: Sites, purpose: str) -> None:
        self._sites, self._purpose, self._identity = sites, purpose, identity_of(sites)
        self._mailboxes: Mailboxes | None = None
        self._streams = ExitStack()

    def join(self, devices: Group, seconds: float | None = None) -> SiteGroup:
        """Collective over this site's devices. Wait until all sites are there, or for so many `seconds`."""
        return SiteGroup(self._identity, led_by_first(devices, lambda: self._wait_for_all(seconds)), devices)

    def _wait_for_all(self, seconds: float | None) -> Group:
        from lightning_wgt.peers.tls.streams import Streams

        identity, sites = self._identity, self._sites
        timeout = sites._timeout.total_seconds() if sites._timeout else None
        if self._mailboxes is None:
            self._mailboxes = Mailboxes(identity.roster, identity.rank, seconds or timeout)
            self._streams.enter_context(Streams(identity, self._mailboxes).running(sites._listen))
        while True:
            with suppress(SiteRestarted):
                group = LinkedGroup(identity.roster, identity.rank, self._mailboxes)
                group.require_same("tasks", {"the task": self._purpose})
                # Every site reports a restart when it hears of it. After a second collective, all have heard.
                group.barrier()
                self._mailboxes.has_joined, self._mailboxes.timeout = True, timeout
                return group

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """After an interruption or an error in the user's own code, a site goes as if it had been killed.

        The others then wait for its return. Any other error is one that a restart would not cure, and ends them all.
        """
        with self._streams:
            if self._mailboxes is None or not isinstance(error, Exception | None):
                return
            if error is None or isinstance(error, PeerError):
                self._mailboxes.leave(str(error or ""))
            elif isinstance(error, UsageError):
                detail = told_to_peers(error) if self._mailboxes.has_joined else str(error)
                self._mailboxes.leave(f"Site {self._sites.name} failed with {detail}")
            else:
                self._mailboxes.flush()
