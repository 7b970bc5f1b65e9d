"""A fit with other sites. When one of them is started again, the rest take the fit up again within the same call."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import TrainerStatus

from lightning_wgt.integration.patches import patched
from lightning_wgt.integration.wgt.site_checkpoints import History, SiteCheckpoints
from lightning_wgt.sites.group import Group, SiteRestarted
from lightning_wgt.sites.site_group import SiteGroup
from lightning_wgt.sites.sites import Connection, Sites


class RejoiningLauncher(_Launcher):
    """Lightning calls a launcher with the whole fit. `of_devices` starts this site's other processes, if it has any."""

    def __init__(self, sites: Sites, of_devices: Any) -> None:
        self._sites, self._of_devices = sites, of_devices

    @property
    def is_interactive_compatible(self) -> bool:
        return self._of_devices is None or self._of_devices.is_interactive_compatible

    def kill(self, signum: Any) -> None:
        if self._of_devices is not None:
            self._of_devices.kill(signum)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        is_fit = trainer.state.fn == "fit"
        function = partial(self._fit, function, trainer) if is_fit else function
        launch = partial(self._of_devices.launch, function, trainer=trainer) if self._of_devices else function
        result = launch(*args, **kwargs)
        self._sites._finished_fits += is_fit
        return result

    def _fit(self, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> None:
        root = Path("." if "://" in trainer.default_root_dir else trainer.default_root_dir)
        self._history = History(root / "wgt_sites" / self._sites._identity().card.fingerprint[:16])
        # A site that restarts in a script's second fit is back at the first, which the others have left.
        self._connection = Connection(self._sites, f"fit number {self._sites._finished_fits + 1} of its script")
        try:
            with self._connection:
                while not _finishes(partial(fit, *args, **kwargs), trainer):
                    pass
        finally:
            del self._connection  # It holds the secret key, and a Trainer may be pickled.
        if trainer.is_global_zero:
            self._history.forget()

    def join(
        self, trainer: Any, devices: Group, undo: ExitStack, *, plain_io: bool
    ) -> tuple[SiteGroup, SiteCheckpoints]:
        """Collective. Wait for all sites, at the start of each try."""
        group = self._connection.join(devices)
        for callback in trainer.checkpoint_callbacks:

            def file_exists(path: str, _: Any, callback: Any = callback) -> bool:
                return devices.broadcast(callback._fs.exists(path))

            undo.enter_context(patched(callback, "ModelCheckpoint.file_exists", file_exists))
        return group, SiteCheckpoints(trainer, group, self._history, plain_io, self._sites._accept_new_roster)


def _finishes(fit: Callable[[], Any], trainer: Any) -> bool:
    try:
        fit()
    except SiteRestarted as restart:
        # These are Lightning's own steps after a failed fit and before a new one.
        call._interrupt(trainer, restart)
        trainer._teardown()
        trainer.state.status, trainer.training, trainer.should_stop = TrainerStatus.RUNNING, True, False
        # A new process remembers no save, and all sites must decide alike when to make the next.
        for callback in trainer.checkpoint_callbacks:
            callback._last_global_step_saved, callback._defer_save_until_validation = 0, False
            callback._last_checkpoint_saved = ""
        return False
    return True
