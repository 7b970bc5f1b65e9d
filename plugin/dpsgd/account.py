"""One DP-SGD run's budget: its plan and ledger at this site, and what a checkpoint says of them."""

import re
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_wgt.dpsgd import balance, calibration, head_statistics, target_range, unfinished
from lightning_wgt.dpsgd.plan import COUNT_ENTRY, Plan, Sampling, Size, count_event, counted, spending_of
from lightning_wgt.dpsgd.ranks_report import Reported
from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy import pooled_noise, statements
from lightning_wgt.privacy.accounting import Tally
from lightning_wgt.privacy.cohort import Cohort, Reservation, run_among
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.spending import whole_budget
from lightning_wgt.privacy.statements import COUNTED, GIVEN
from lightning_wgt.tasks import Task

FORMAT = 3


@dataclass(frozen=True)
class Options:
    budget: Budget
    max_grad_norm: float
    folder: Path | None = None
    cohort: Cohort | None = None
    secure: bool = True
    pooled: bool = False
    size: Size | None = None
    """The size to plan for, if it is not left to the account to count."""
    balance: bool = False
    calibrate: bool | None = False
    """None leaves it to the module: yes if it ends in a `LinearHead`."""
    sensitivity: float | Mapping[int, float] | None = None
    task: Task | None = None
    """If the caller knows it. A module that cannot be calibrated is then no mistake."""


class Covered(NamedTuple):
    """What a guarantee holds for."""

    budget: Budget
    secure: bool
    facts: set[str]
    weights: str


class Account:
    """The ledger, not the checkpoint, counts the steps: those after the last save were spent too."""

    def __init__(self, options: Options) -> None:
        self.options, self._folder = options, options.folder
        self._ledger: Ledger | None = None
        self._marker: unfinished.Marker | None = None
        self._run = ""
        self._died: unfinished.DiedRuns | None = None
        self._size: Size | None = None
        self._is_count_paid = self._is_checkpointed = False
        self._plans: list[Plan] = []
        self._place = 0
        """Which of the plans is this site's."""
        self._sites: list[str] = []
        """Under a roster, the fingerprint of the site of each plan. Later rosters may have fewer sites."""
        self._pools: list[list[Any]] = []
        """The sites' names, and how many may collude, for each roster under which noise was pooled."""
        self._steps_at_save, self._spent_before = 0, 0.0
        self._reported = Reported()
        self._guarantee = (options.budget, options.secure)
        """What holds for the weights. A loaded checkpoint brings its own, whatever this object was given."""
        self._weakest: list[Any] = []
        """The largest ε and δ of any site, and whether all are secure: the guarantee of the model that they share."""
        self.has_finished = False
        self.caveats: set[str] = set()
        """The facts for the statement that do not follow from the plans."""
        self.pretrained: list[str] = []
        """The pretrained networks that the model holds."""
        self.class_shares: list[Any] = []
        """The noisy shares for `balance`, and their noise. A ledger forgets pooled results when a site leaves."""
        self.final_weights = ""
        """Their checksum, once a fit has ended."""

    @property
    def has_begun(self) -> bool:
        return bool(self._plans)

    @property
    def pooled_rate(self) -> float | None:
        """The sites' common sampling rate, once it is planned. It stays as it is when a site leaves."""
        return self._plans[0].sampling.rate if self._pools else None

    @property
    def spent(self) -> float:
        return self._reported.spent if self._ledger is None else self._ledger.spent

    @property
    def owes_a_calibration(self) -> bool:
        """A checkpoint that was saved after the calibration says so, since its weights hold it already."""
        is_done = self.caveats & {statements.BALANCED, statements.SENSITIVE}
        return bool(self._plans and self._plans[self._place].calibration_shares and not is_done)

    @property
    def steps_taken(self) -> int:
        if self._ledger is None or not self._plans:
            return 0
        entries = sum(
            name not in (COUNT_ENTRY, balance.ENTRY, *head_statistics.SHARES, *target_range.SHARES)
            and not name.startswith(calibration.PREFIX)
            for name, _ in self._ledger.entries
        )
        return -(-entries // self._plans[self._place].sampling.samplers)

    def close(self, *, reports: bool) -> None:
        """After a fit. One process of a machine `reports` to the one that started it."""
        self._died = None  # It holds a group of peers, and this object may be pickled.
        if reports:
            self._reported.spent, self._reported.description = self.spent, self._description()

    def covered(self, *, has_patients: bool) -> Covered:
        (budget, secure), known = self._guarantee, self._description()
        if weakest := known.get("weakest"):
            budget, secure = Budget(*weakest[:2]), weakest[2]
        source = self.options.size.source if self.options.size else COUNTED
        facts = set(known.get("facts", ["patients" * has_patients, "pooled" * self.options.pooled, source]))
        return Covered(budget, secure, facts, known.get("weights", ""))

    def statement(self, *, has_patients: bool) -> str:
        (budget, secure, facts, _), known = self.covered(has_patients=has_patients), self._description()
        pools = known.get("pools", []) * secure
        events = Plan.from_json(known["plan"]).events(budget) if pools else {}
        trust = [statements.about_pooled_noise(names, colluding, budget, events) for names, colluding in pools]
        return statements.of_a_model(
            budget, facts, known.get("pretrained", self.pretrained), secure=secure, trust=trust
        )

    def _description(self) -> dict[str, Any]:
        if not self._plans:
            return self._reported.description
        patients = all(plan.sampling.unit == "patient" for plan in self._plans)
        sites = bool(self._sites) or len(self._plans) > self._plans[0].sampling.samplers
        facts = ["planned", *["patients"] * patients, *["sites"] * sites, *self.caveats]
        facts += [plan.sampling.source for plan in self._plans]
        return {
            "facts": facts,
            "pretrained": self.pretrained,
            "pools": self._pools,
            "plan": asdict(self._plans[self._place]),
            "weights": self.final_weights,
            "weakest": self._weakest,
        }

    def begin(self, group: Group, default_folder: Path) -> None:
        """Collective. Give the run a name, unless it has one or a checkpoint that is loaded afterwards brings one."""
        proposed = group.broadcast(self._run or secrets.token_hex(6))
        self._run = self._run if self._plans else proposed
        self._folder = self._folder or default_folder
        self._spent_before = self.spent if self._description() else 0.0
        self._marker, self._is_checkpointed, self.final_weights = None, False, ""

    def forget_if_unspent(self) -> None:
        """After a failure, so that the next fit plans anew. A site that was restarted has no plans either."""
        if not self._steps_at_save and not (self.spent if self._ledger is None else self._ledger.has_results):
            if not self.spent:
                self.mark_finished()
            self._run, self._plans, self._sites, self._pools, self._ledger = "", [], [], [], None
            self._weakest, self._reported.description = [], {}

    def size_for(self, group: Group, true_number: int, noise: NoiseSource, *, has_sites: bool) -> Size:
        """Collective. The size to plan for. One that this run, or a died one, has already drawn is used again."""
        options = self.options
        with group.failing_together(private=True):
            if self._plans:
                planned = self._plans[self._places_of(group)[group.rank]].sampling.size
                if not planned.could_be_of(true_number, self._guarantee[0]):
                    raise UsageError(
                        f"This DP-SGD run was planned for about {planned.units} records or patients, and the data has "
                        f"{true_number}. Keep the data as it was, or start a new run with a new DPSGD."
                    )
                return options.size if options.size and options.size.source == GIVEN else planned
        self._size, self._is_count_paid, self._died = options.size, False, None
        if has_sites:
            assert self._folder is not None
            self._died = unfinished.DiedRuns(self._folder, group, options.budget, secure=options.secure)
            self._size, self._is_count_paid = self._died.size_for(true_number, options.size)
        self._size = self._size or counted(true_number, options.budget, noise)
        self._run = (self._died and self._died.only_counted(self._size)) or self._run
        return self._size

    def pay_before_telling(self, group: Group, unit: str, session: ExitStack) -> None:
        """Collective. Record a new count now, because other machines are about to hear of it."""
        options, is_due = self.options, self._size is not None and self._size.source == COUNTED
        with group.failing_together(private=True):
            if self._plans or not is_due or self._is_count_paid or (path := self._path(group, group.rank)) is None:
                return
            ledger = self._ledger = Ledger(options.budget, path, secure=options.secure)
            event, self._sites = count_event(options.budget), group.fingerprints
            if options.cohort is not None:
                whole = self._reservation(options.cohort, [whole_budget(options.budget)] * group.size, unit, group.rank)
                whole.require_room(ledger.identity, len(ledger.entries))
                ledger.charge_to(self._reservation(options.cohort, [{event: 1}] * group.size, unit, group.rank))
            self.mark_unfinished(session)
            ledger.record(COUNT_ENTRY, event)

    def pay_for_the_count(self) -> None:
        """Before the first noisy result that follows from the plan."""
        assert self._ledger is not None
        is_paid = any(name == COUNT_ENTRY for name, _ in self._ledger.entries)
        if self._plans[self._place].sampling.source == COUNTED and not is_paid:
            self._ledger.record(COUNT_ENTRY, count_event(self.options.budget))

    def adopt_an_abandoned_run(
        self, group: Group, sampling: Sampling, steps: int, head_weights: int, balances: bool, measures_targets: bool
    ) -> bool:
        """For sites that start without a checkpoint: go on with the ledger of the same run, if it died. Collective."""

        def has_our_plan(state: dict[str, Any]) -> bool:
            if state["run"] == self._run or (len(state["plans"]), state.get("pretrained", [])) != (
                group.size,
                self.pretrained,
            ):
                return False
            plan, wanted = Plan.from_json(state["plans"][group.rank]), (sampling, steps, head_weights, balances)
            return (
                plan.sampling,
                plan.steps,
                plan.head_weights,
                plan.balances,
                plan.measures_targets,
                plan.max_grad_norm,
            ) == (
                *wanted,
                measures_targets,
                self.options.max_grad_norm,
            )

        if self._plans or self._died is None or (state := self._died.to_go_on_with(has_our_plan)) is None:
            return False
        self.load(state | {"ledger_dir": self._folder, "caveats": self.caveats, "steps": 0})
        return True

    def mark_unfinished(self, session: ExitStack) -> None:
        if self._ledger is None or self._ledger.path is None:
            return
        own = self._plans[self._place].sampling.size if self._plans else self._size
        state = self._state() | {"size": own, "checkpointed": self._is_checkpointed or self._steps_at_save > 0}
        if self._marker is None or self._marker.ledger != self._ledger.path:
            self._marker = unfinished.Marker(self._ledger.path, session)
        self._marker.write(state)

    def note_a_checkpoint(self, session: ExitStack) -> None:
        """Call this once a checkpoint with steps in it is whole."""
        if self._marker is not None and not self._is_checkpointed:
            self._is_checkpointed = True
            self.mark_unfinished(session)

    def mark_finished(self) -> None:
        if self._marker is not None:
            unfinished.remove_marker(self._marker.ledger)

    def end_as_site(self, fingerprint: str) -> None:
        """For a run that was loaded from its last checkpoint, and is not opened again."""
        assert self._folder is not None
        self._place = self._sites.index(fingerprint)
        unfinished.remove_marker(self._folder / f"{self._run}.rank{self._place}.jsonl")

    def open(
        self,
        group: Group,
        sampling: Sampling,
        steps: int,
        head_weights: int,
        balances: bool = False,
        measures_targets: bool = False,
        shares: tuple[float, ...] = (),
    ) -> tuple[Plan, Ledger]:
        """Calibrate the noise for a new run, or check that an old one can go on. Collective."""
        options, is_new = self.options, not self._plans
        with group.failing_together():
            self._path(group, 0)
            if is_new and self._spent_before:
                raise BudgetExceededError(
                    "This DPSGD has already spent from its budget in other processes. Resume that run with ckpt_path=. "
                    "Another run needs a new DPSGD, and their ε add up."
                )
            beside = head_weights, balances, measures_targets, shares
            own = Plan.calibrated(options.budget, sampling, steps, options.max_grad_norm, *beside) if is_new else None
            places = list(range(group.size)) if is_new else self._places_of(group)
        if own is not None:
            self._plan_together(group, own)
        place = self._place = places[group.rank]
        plan = self._plans[place]
        self._share_the_guarantee(group)
        pool = self._pool(group, plan, places) if options.pooled else None
        path = self._path(group, place)
        with group.failing_together(private=bool(self._sites)):  # These messages name this site's folders.
            if not is_new and path is not None and not path.exists():
                raise UsageError(
                    f"The ledger {path} is missing, so the steps taken after the last checkpoint are unknown. "
                    "Pass the folder that holds it as DPSGD(ledger_dir=...)."
                )
            if (plan.sampling, plan.max_grad_norm, plan.balances) != (sampling, options.max_grad_norm, balances):
                raise UsageError(
                    f"This DP-SGD run was planned for {plan.sampling} and max_grad_norm={plan.max_grad_norm:g}. Keep "
                    "the data, the patients, the batch size, the clipping and balance= as they were, or start a new "
                    "run with a new DPSGD."
                )
            self._ledger = Ledger(options.budget, path, secure=options.secure, pool=pool)
            self._pools = [[terms.sites, terms.colluding] for terms in self._ledger.terms]
            if path is not None and self.steps_taken < self._steps_at_save:
                raise UsageError(f"The ledger {path} is older than the checkpoint. Restore its latest version.")
            if path is not None and options.cohort is not None:
                events = [own.events(options.budget) for own in self._plans]
                self._ledger.charge_to(self._reservation(options.cohort, events, plan.sampling.unit, place))
        # If the ranks are killed before they report, their parent process assumes that the whole budget is spent.
        self._reported.spent, self._reported.description = options.budget.epsilon, self._description()
        return plan, self._ledger

    def _path(self, group: Group, place: int) -> Path | None:
        """Of the ledger. A site's first device records the draws of all its devices, and nothing leaves past it."""
        assert self._folder is not None
        if not re.fullmatch("[0-9a-f]{12}", self._run):
            raise UsageError(f"{self._run!r}, from rank 0 or a checkpoint, is not the name of a DP-SGD run.")
        return None if group.devices.rank else self._folder.absolute() / f"{self._run}.rank{place}.jsonl"

    def _reservation(self, cohort: Cohort, events: list[Tally], unit: str, place: int) -> Reservation:
        spending = spending_of(events, unit, self.options.budget, pooled=self.options.pooled)
        return Reservation(cohort, spending, run_among(self._run, self._sites), place)

    def _share_the_guarantee(self, group: Group) -> None:
        budget, secure = self._guarantee
        own = [[budget.epsilon, budget.delta, secure], *([self._weakest] if self._weakest else [])]
        guarantees, caveats = zip(*group.all_gather([own, self.caveats]), strict=True)
        epsilons, deltas, secures = zip(*(one for some in guarantees for one in some), strict=True)
        self._weakest, self.caveats = [max(epsilons), max(deltas), all(secures)], set().union(*caveats)

    def _plan_together(self, group: Group, own: Plan) -> None:
        plans = [Plan.from_json(fields) for fields in group.all_gather(asdict(own))]
        plans[group.rank] = own
        if self.options.pooled:  # Hosts may round differently, and more noise is always safe.
            most = max(plan.noise_multiplier for plan in plans)
            plans = [replace(plan, noise_multiplier=most) for plan in plans]
        self._plans, self._sites = plans, group.fingerprints

    def _places_of(self, group: Group) -> list[int]:
        """For each rank, the number of its plan and of its ledger."""
        if bool(self._pools) != self.options.pooled:
            raise UsageError(f"This DP-SGD run was planned with pooled={bool(self._pools)}. Resume it so.")
        present = group.fingerprints
        if present and self._sites:
            if not set(present) <= set(self._sites):
                raise UsageError(
                    "A DP-SGD run can lose sites, but take in no new one. Start a new run with a new DPSGD."
                )
            return list(map(self._sites.index, present))
        if present or self._sites:
            raise UsageError(f"This DP-SGD run was planned {'with' if self._sites else 'without'} Sites. Resume it so.")
        if len(self._plans) != group.size:
            raise UsageError(
                f"This DP-SGD run has a ledger for each of {len(self._plans)} ranks. Resume it on as many."
            )
        return list(range(group.size))

    def _pool(self, group: Group, plan: Plan, places: list[int]) -> pooled_noise.NoisePool:
        settings = {"method": "DP-SGD", **vars(self.options.budget), "secure": self.options.secure}
        settings |= asdict(plan) | asdict(plan.sampling)
        settings["units"] = sum(self._plans[place].sampling.records for place in places)
        settings["calibration_shares"] = list(plan.calibration_shares)
        # A stored ledger holds these terms, and one from before the later ones existed must still match.
        later = ("balances", "measures_targets", "calibration_shares")
        own = ("sampling", "records", "source", *(name for name in later if not settings[name]))
        return group.pool({name: value for name, value in settings.items() if name not in own})

    def state(self) -> dict[str, Any]:
        return self._state() if self._plans else {}

    def _state(self) -> dict[str, Any]:
        assert self._folder is not None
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
            "sites": self._sites,
            "pools": self._pools,
            "weakest": self._weakest,
            "class_shares": self.class_shares,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise UsageError(f"The checkpoint's DP-SGD state has format {state['format']}. Upgrade lightning-wgt.")
        if state["run"] != self._run:
            self._ledger, self._place = None, 0
        self._weakest, self.class_shares = state.get("weakest", []), state.get("class_shares", [])
        self._run, self._steps_at_save = state["run"], state["steps"]
        self._guarantee = (Budget(state["epsilon"], state["delta"]), state["secure"])
        self.caveats, self.pretrained = set(state.get("caveats", ())), state.get("pretrained", [])
        self._sites, self._pools = state.get("sites", []), state.get("pools", [])
        self._folder = self.options.folder or Path(state["ledger_dir"])
        self._plans = [Plan.from_json(fields) for fields in state["plans"]]
        self._reported.spent = max(state["spent"], self.spent)
