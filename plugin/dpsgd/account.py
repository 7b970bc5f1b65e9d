"""One DP-SGD run's budget: its plan and ledger at this site, and what a checkpoint says of them."""

import re
import secrets
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.dpsgd import head_statistics, statement, unfinished
from lightning_wgt.dpsgd.plan import Plan, Sampling, spending_of
from lightning_wgt.errors import BudgetExceededError, UsageError, notify
from lightning_wgt.privacy.cohort import Cohort, Reservation
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.sites.group import Group

FORMAT = 2


class Account:
    """The ledger, not the checkpoint, counts the steps: those after the last save were spent too."""

    def __init__(
        self, budget: Budget, max_grad_norm: float, folder: Path | None, cohort: Cohort | None = None, *, secure: bool
    ) -> None:
        self._cohort = cohort
        self._budget, self._max_grad_norm, self._secure = budget, max_grad_norm, secure
        self._chosen_folder = self._folder = folder
        self._ledger: Ledger | None = None
        self._marker: unfinished.Marker | None = None
        self._run = ""
        self._plans: list[Plan] = []
        self._steps_at_save, self._spent_before = 0, 0.0
        # When the ranks are spawned or forked, their parent process sees what they spent only through shared memory.
        self._reported = torch.zeros((), dtype=torch.float64).share_memory_()
        self._reported_facts = torch.zeros(len(statement.FACTS), dtype=torch.bool).share_memory_()
        self._reported_names = torch.zeros(4096, dtype=torch.uint8).share_memory_()
        self._guarantee = (budget, secure)
        """What holds for the weights. A loaded checkpoint brings its own, whatever this object was given."""
        self.caveats: set[str] = set()
        """The `statement.FACTS` that do not follow from the plans."""
        self.pretrained: list[str] = []
        """The pretrained networks that the model holds."""

    @property
    def has_begun(self) -> bool:
        return bool(self._plans)

    @property
    def spent(self) -> float:
        return float(self._reported) if self._ledger is None else self._ledger.spent

    @property
    def steps_taken(self) -> int:
        if self._ledger is None:
            return 0
        entries = sum(name not in head_statistics.SHARES for name, _ in self._ledger.entries)
        return -(-entries // self._plans[0].sampling.samplers)

    def report(self) -> None:
        self._reported.fill_(self.spent)
        self._reported_facts.copy_(torch.tensor([fact in self._facts() for fact in statement.FACTS]))
        if self._plans:
            self._reported_names.copy_(torch.tensor(list("\n".join(self.pretrained).encode().ljust(4096)[:4096])))

    def statement(self, *, grouped: bool) -> str:
        budget, secure = self._guarantee
        pretrained = self.pretrained or bytes(self._reported_names.tolist()).decode().strip("\0 ").splitlines()
        return statement.in_words(budget, self._facts() or {"patients" * grouped}, pretrained, secure=secure)

    def _facts(self) -> set[str]:
        if not self._plans:
            return {fact for fact, holds in zip(statement.FACTS, self._reported_facts, strict=True) if holds}
        patients = all(plan.sampling.unit == "patient" for plan in self._plans)
        sites = len(self._plans) > self._plans[0].sampling.samplers
        return {"planned", *["patients"] * patients, *["sites"] * sites, *self.caveats}

    def begin(self, group: Group, default_folder: Path) -> None:
        """Collective. Give the run a name, unless a checkpoint that is loaded afterwards brings its own."""
        self._run = group.broadcast(self._run or secrets.token_hex(6))
        self._folder = self._folder or default_folder
        self._spent_before = self.spent

    def adopt_an_abandoned_run(self, group: Group, sampling: Sampling, steps: int, head_weights: int) -> bool:
        """For sites that start without a checkpoint: go on with the ledger of the same run, if it died. Collective."""
        if self._plans or self._folder is None:
            return False
        states = unfinished.abandoned(self._folder, group.rank)
        same = [state for state in states if self._would_plan(state, group, (sampling, steps, head_weights))]
        runs = group.all_gather(same[0]["run"] if same else None)
        if same and len(set(runs)) == 1:
            self.load(same[0] | {"ledger_dir": self._folder, "caveats": self.caveats})
            notify(
                f"DPSGD goes on with the ledger of the run {self._run}, which died without a checkpoint. Its steps "
                "reached the other sites, so they count."
            )
            return True
        if states := states or unfinished.abandoned(self._folder):  # This site may have had another rank.
            notify(
                f"The run {states[0]['run']} in {self._folder} died, and its steps reached the other sites. This run "
                "cannot go on with its ledger, so their ε add up."
            )
        return False

    def _would_plan(self, state: dict[str, Any], group: Group, wanted: tuple[Sampling, int, int]) -> bool:
        plan = Plan.from_json(state["plans"][group.rank])
        theirs = (len(state["plans"]), state["epsilon"], state["delta"], state["secure"], state.get("pretrained", []))
        ours = (group.size, self._budget.epsilon, self._budget.delta, self._secure, self.pretrained)
        is_same_run = (plan.sampling, plan.steps, plan.head_weights) == wanted
        return theirs == ours and is_same_run and plan.max_grad_norm == self._max_grad_norm

    def mark_unfinished(self, session: ExitStack) -> None:
        if self._ledger is not None and self._ledger.path is not None:
            self._marker = unfinished.Marker(self._ledger.path, self.state(), session)

    def mark_finished(self) -> None:
        if self._marker is not None:
            self._marker.remove()

    def open(self, group: Group, sampling: Sampling, steps: int, head_weights: int) -> tuple[Plan, Ledger]:
        """Calibrate the noise for a new run, or check that an old one can go on. Collective."""
        assert self._folder is not None
        if not re.fullmatch("[0-9a-f]{12}", self._run):
            raise UsageError(f"{self._run!r}, from rank 0 or a checkpoint, is not the name of a DP-SGD run.")
        path = self._folder.absolute() / f"{self._run}.rank{group.rank}.jsonl"
        if not self._plans and self._spent_before:
            raise BudgetExceededError(
                "This DPSGD has already spent from its budget in other processes. Resume that run with ckpt_path=. "
                "Another run needs a new DPSGD, and their ε add up."
            )
        if not self._plans:
            plan = Plan.calibrated(self._budget, sampling, steps, self._max_grad_norm, head_weights)
            self._plans = [Plan.from_json(fields) for fields in group.all_gather(asdict(plan))]
        elif len(self._plans) != group.size:
            raise UsageError(
                f"This DP-SGD run has a ledger for each of {len(self._plans)} ranks. Resume it on as many."
            )
        elif not path.exists():
            raise UsageError(
                f"The ledger {path} is missing, so the steps taken after the last checkpoint are unknown. "
                "Pass the folder that holds it as DPSGD(ledger_dir=...)."
            )
        plan = self._plans[group.rank]
        if (plan.sampling, plan.max_grad_norm) != (sampling, self._max_grad_norm):
            raise UsageError(
                f"This DP-SGD run was planned for {plan.sampling} and max_grad_norm={plan.max_grad_norm:g}. Keep the "
                "data, the patients, the batch size and the clipping as they were, or start a new run with a new DPSGD."
            )
        self._ledger = Ledger(self._budget, path, secure=self._secure)
        if self.steps_taken < self._steps_at_save:
            raise UsageError(f"The ledger {path} is older than the checkpoint. Restore its latest version.")
        if self._cohort is not None:
            spending = spending_of(self._plans, self._budget, group.rank)
            self._ledger.charge_to(Reservation(self._cohort, spending, self._run, group.rank))
        # If the ranks are killed before they report, their parent process assumes that the whole budget is spent.
        self._reported.fill_(self._budget.epsilon)
        return plan, self._ledger

    def state(self) -> dict[str, Any]:
        if not self._plans or self._folder is None:
            return {}
        return {
            "format": FORMAT,
            "run": self._run,
            "ledger_dir": str(self._folder.absolute()),
            "plans": [asdict(plan) for plan in self._plans],
            "steps": max(self.steps_taken, self._steps_at_save),
            "spent": self.spent,
            **vars(self._guarantee[0]),
            "secure": self._guarantee[1],
            "caveats": sorted(self.caveats),
            "pretrained": self.pretrained,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise UsageError(f"The checkpoint's DP-SGD state has format {state['format']}. Upgrade lightning-wgt.")
        if state["run"] != self._run:
            self._ledger = None
        self._run, self._steps_at_save = state["run"], state["steps"]
        self._guarantee = (Budget(state["epsilon"], state["delta"]), state["secure"])
        self.caveats, self.pretrained = set(state.get("caveats", ())), state.get("pretrained", [])
        self._folder = self._chosen_folder or Path(state["ledger_dir"])
        self._plans = [Plan.from_json(fields) for fields in state["plans"]]
        self._reported.fill_(max(state["spent"], self.spent))
