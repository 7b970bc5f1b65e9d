"""One DP-SGD run's budget: its plan and ledger at this site, and what a checkpoint says of them."""

import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_wgt import _peers
from lightning_wgt.dpsgd.plan import Plan
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.accounting import calibrate_sampled_gaussian
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger

FORMAT = 1


class Account:
    """The ledger, not the checkpoint, counts the steps: those after the last save were spent too."""

    def __init__(self, budget: Budget, max_grad_norm: float, folder: Path | None, *, secure: bool) -> None:
        self.ledger: Ledger | None = None
        self.share_seed = 0
        self._budget, self._max_grad_norm, self._secure = budget, max_grad_norm, secure
        self._chosen_folder = self._folder = folder
        self._run = ""
        self._plans: list[Plan] = []
        self._steps_at_save = 0

    @property
    def has_begun(self) -> bool:
        return bool(self._plans)

    def begin(self, default_folder: Path) -> None:
        """Name the run. Collective. A checkpoint that is loaded afterwards takes over."""
        self._run, self.share_seed = _peers.broadcast_value(
            (self._run, self.share_seed) if self._run else (secrets.token_hex(6), secrets.randbits(32))
        )
        self._folder = self._folder or default_folder

    def open(self, rank: int, expected_batch_size: float, rate: float, steps: int) -> tuple[Plan, Ledger]:
        """Calibrate the noise for a new run, or check that an old one can go on. Collective."""
        assert self._folder is not None
        path = self._folder.absolute() / f"{self._run}.rank{rank}.jsonl"
        if not self._plans:
            noise = calibrate_sampled_gaussian(rate, steps, self._budget).noise_multiplier
            plan = Plan(expected_batch_size, rate, noise, self._max_grad_norm, steps)
            self._plans = [Plan(**fields) for fields in _peers.gather_values(asdict(plan))]
        elif len(self._plans) != _peers.world_size():
            raise UsageError(
                f"This DP-SGD run has a ledger for each of {len(self._plans)} ranks. Resume it on as many."
            )
        elif not path.exists():
            raise UsageError(
                f"The ledger {path} is missing, so the steps taken after the last checkpoint are unknown. "
                "Pass the folder that holds it as DPSGD(ledger_dir=...)."
            )
        plan = self._plans[rank]
        if (plan.sampling_rate, plan.max_grad_norm) != (rate, self._max_grad_norm):
            raise UsageError(
                f"This DP-SGD run was planned for a sampling rate of {plan.sampling_rate:.4g} and max_grad_norm="
                f"{plan.max_grad_norm:g}, not {rate:.4g} and {self._max_grad_norm:g}. Keep the data, the batch size "
                "and the clipping as they were, or start a new run with a new DPSGD."
            )
        self.ledger = Ledger(self._budget, path, secure=self._secure)
        if len(self.ledger.entries) < self._steps_at_save:
            raise UsageError(f"The ledger {path} is older than the checkpoint. Restore its latest version.")
        # One look ahead spares every step its own accounting.
        self.ledger.fits(plan.event, max(plan.steps - len(self.ledger.entries), 0))
        return plan, self.ledger

    def state(self) -> dict[str, Any]:
        if self.ledger is None or self._folder is None:
            return {}
        return {
            "format": FORMAT,
            "run": self._run,
            "ledger_dir": str(self._folder.absolute()),
            "share_seed": self.share_seed,
            "plans": [asdict(plan) for plan in self._plans],
            "steps": len(self.ledger.entries),
            "spent": self.ledger.spent,
            "delta": self._budget.delta,
            "secure": self._secure,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise UsageError(f"The checkpoint's DP-SGD state has format {state['format']}. Upgrade lightning-wgt.")
        self._run, self.share_seed = state["run"], state["share_seed"]
        self._folder = self._chosen_folder or Path(state["ledger_dir"])
        self._plans = [Plan(**fields) for fields in state["plans"]]
        self._steps_at_save = state["steps"]
