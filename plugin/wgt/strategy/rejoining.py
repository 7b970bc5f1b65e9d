"""A fit with other sites. When one of them is started again, the rest take the fit up again within the same call."""

import atexit
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import TrainerStatus

from lightning_wgt.errors import PeerError, UsageError, notify
from lightning_wgt.patches import patched
from lightning_wgt.peers.group import Group, SiteRestarted
from lightning_wgt.peers.site_group import SiteGroup
from lightning_wgt.peers.sites import Connection, Sites, identity_of, roster_of
from lightning_wgt.trainers import Checkpointing, run_no_steps
from lightning_wgt.wgt.strategy.agreement import dpsgd_options
from lightning_wgt.wgt.strategy.site_checkpoints import History, SiteCheckpoints, forget

_SECONDS_TO_FIND_PEERS_AFTER_THE_END = 10
_STEPS_TO_WAIT_FOR_A_CHECKPOINT = 16
_finished: set[Path] = set()
"""The homes of the private fits that this process has finished. A script can still die before it saves their models."""


class RejoiningLauncher(_Launcher):
    """Lightning calls a launcher with the whole fit. `of_devices` starts this site's other processes, if it has any."""

    def __init__(self, sites: Sites, of_devices: Any) -> None:
        self._sites, self._of_devices = sites, of_devices
        self.ends_alone = False
        """Whether this site was killed with the final model in hand, and the others have left since."""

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
        if not is_fit:
            return launch(*args, **kwargs)
        if (home := _home_of(trainer, self._sites)) in _finished:
            _finished.remove(home)
            forget(home)
        result = launch(*args, **kwargs)
        if trainer.is_global_zero:
            _finished.add(home) if dpsgd_options(trainer) else forget(home)
        self._sites.finished_fits += 1
        return result

    def _fit(self, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._history: History | None = None
        self._had_ended, fit = False, partial(fit, *args, **kwargs)
        # A site that restarts in a script's second fit is back at the first, which the others have left.
        self._connection = Connection(self._sites, f"fit number {self._sites.finished_fits + 1} of its script")
        try:
            with self._connection:
                while not _finishes(fit, trainer):
                    pass
        except (PeerError, UsageError) as error:
            if not self._had_ended:
                raise
            _begin_again(trainer, error)
            self._end_alone(fit, trainer)
        finally:
            del self._connection  # It holds the secret key, and a Trainer may be pickled.

    def join(
        self, trainer: Any, devices: Group, undo: ExitStack, *, plain_io: bool
    ) -> tuple[SiteGroup, SiteCheckpoints]:
        """Collective. Wait for all sites, at the start of each try."""
        if self._history is None:
            self._history = _history_of(trainer, self._sites)
            self._had_ended = self._history.has_ended
        group = self._connection.join(devices, _SECONDS_TO_FIND_PEERS_AFTER_THE_END if self._had_ended else None)
        for callback in trainer.checkpoint_callbacks:

            def file_exists(path: str, _: Any, callback: Any = callback) -> bool:
                return devices.broadcast(callback._fs.exists(path))

            undo.enter_context(patched(callback, "ModelCheckpoint.file_exists", file_exists))
        # The end is saved before any hook of the user's can fail. The latest steps are saved after all of them.
        end, own = _SaveTheEnd(self._history.path_of("end")), list[L.Callback]()
        if dpsgd_options(trainer) is not None:
            patience = _STEPS_TO_WAIT_FOR_A_CHECKPOINT if trainer.checkpoint_callbacks else 1
            own.append(Checkpointing(self._history.path_of("latest"), patience=patience))
        trainer.callbacks[:] = [end, *trainer.callbacks, *own]
        for callback in (end, *own):
            undo.callback(_remove, trainer, callback)

        def run(run: Callable[[], None] = trainer.fit_loop.run) -> None:
            run()
            if trainer.global_step and not end.has_run:
                run_no_steps(trainer.fit_loop)

        undo.enter_context(patched(trainer.fit_loop, "_FitLoop.run", run))
        return group, SiteCheckpoints(trainer, group, self._history, plain_io, self._sites.accept_new_roster)

    def _end_alone(self, fit: Callable[[], Any], trainer: Any) -> None:
        assert self._history is not None
        end, connector = self._history.path_of("end"), trainer._checkpoint_connector
        notify(
            f"This fit had taken its last step when its script died, so it ends with the model in {end}. For a new "
            "run, delete that folder."
        )

        def resume(_: Any = None, weights_only: bool | None = None, resume: Any = connector.resume_start) -> None:
            resume(end, weights_only)

        self.ends_alone = True
        try:
            with (
                patched(connector, "_CheckpointConnector.resume_start", resume),
                patched(trainer.fit_loop, "_FitLoop.run", partial(run_no_steps, trainer.fit_loop)),
            ):
                fit()
        finally:
            self.ends_alone = False


class _SaveTheEnd(L.Callback):
    def __init__(self, path: str) -> None:
        self._path, self.has_run = path, False

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.has_run = True
        trainer.save_checkpoint(self._path, weights_only=False)


def _home_of(trainer: Any, sites: Sites) -> Path:
    root, later = Path("." if "://" in trainer.default_root_dir else trainer.default_root_dir), sites.finished_fits
    return root.absolute() / "wgt_sites" / (identity_of(sites).card.fingerprint[:16] + f"-fit{later + 1}" * bool(later))


def _history_of(trainer: Any, sites: Sites) -> History:
    """A private fit is known by its ledgers, so it also goes on after a callback that crashed it has been removed."""
    kind, settings = repr(sorted({type(callback).__name__ for callback in trainer.callbacks})), list[Any]()
    if private := dpsgd_options(trainer):
        kind, settings = repr("DPSGD"), [private.folder and str(private.folder.absolute()), private.budget.epsilon]
        settings += [private.budget.delta, private.max_grad_norm, private.pooled]
    fit = [roster_of(sites).members_digest, kind]
    return History(_home_of(trainer, sites), fit, [trainer.max_epochs, trainer.max_steps, *settings])


@atexit.register
def _forget_unless_failing() -> None:
    """After an uncaught exception, the script will be started again, and must not pay for its models twice."""
    for home in () if hasattr(sys, "last_value") else _finished:
        forget(home)


def _remove(trainer: Any, callback: L.Callback) -> None:
    trainer.callbacks.remove(callback)


def _finishes(fit: Callable[[], Any], trainer: Any) -> bool:
    try:
        fit()
    except SiteRestarted as restart:
        _begin_again(trainer, restart)
        return False
    return True


def _begin_again(trainer: Any, failure: BaseException) -> None:
    """These are Lightning's own steps after a failed fit and before a new one."""
    call._interrupt(trainer, failure)
    trainer._teardown()
    trainer.state.status, trainer.training, trainer.should_stop = TrainerStatus.RUNNING, True, False
    # A new process remembers no save, and all sites must decide alike when to make the next.
    for callback in trainer.checkpoint_callbacks:
        callback._last_global_step_saved, callback._defer_save_until_validation = 0, False
        callback._last_checkpoint_saved = ""
