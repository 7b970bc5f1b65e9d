"""One DP-SGD run's budget: its plan and ledger at this site, and what a checkpoint says of them."""

import re
import secrets
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lightning_wgt.dpsgd import head_statistics, statement, unfinished
from lightning_wgt.dpsgd.plan import Plan, Sampling, spending_of
from lightning_wgt.dpsgd.reported import Reported
from lightning_wgt.errors import BudgetExceededError, UsageError, notify
from lightning_wgt.privacy import pooling
from lightning_wgt.privacy.cohort import Cohort, Reservation, run_among
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.sites.group import Group, SingleProcess
from lightning_wgt.sites.site_group import SiteGroup

FORMAT = 2


@dataclass(frozen=True)
class Options:
    budget: Budget
    max_grad_norm: float
    folder: Path | None = None
    cohort: Cohort | None = None
    secure: bool = True
    pooled: bool = False


class Account:
    """The ledger, not the checkpoint, counts the steps: those after the last save were spent too."""

    def __init__(self, options: Options) -> None:
        self.options, self._folder = options, options.folder
        self._ledger: Ledger | None = None
        self._marker: unfinished.Marker | None = None
        self._run = ""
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
    def steps_taken(self) -> int:
        if self._ledger is None:
            return 0
        entries = sum(name not in head_statistics.SHARES for name, _ in self._ledger.entries)
        return -(-entries // self._plans[self._place].sampling.samplers)

    def report(self) -> None:
        self._reported.spent = self.spent
        self._reported.description = self._description()

    def statement(self, *, grouped: bool) -> str:
        (budget, secure), known = self._guarantee, self._description()
        if weakest := known.get("weakest"):
            budget, secure = Budget(*weakest[:2]), weakest[2]
        facts = set(known.get("facts", ["patients" * grouped, "pooled" * self.options.pooled]))
        pools = known.get("pools", []) * secure
        events = Plan.from_json(known["plan"]).events(budget) if pools else {}
        trust = [pooling.assumption(names, colluding, budget, events) for names, colluding in pools]
        return statement.in_words(budget, facts, known.get("pretrained", self.pretrained), secure=secure, trust=trust)

    def _description(self) -> dict[str, Any]:
        if not self._plans:
            return self._reported.description
        patients = all(plan.sampling.unit == "patient" for plan in self._plans)
        sites = bool(self._sites) or len(self._plans) > self._plans[0].sampling.samplers
        facts = ["planned", *["patients"] * patients, *["sites"] * sites, *self.caveats]
        return {
            "facts": facts,
            "pretrained": self.pretrained,
            "pools": self._pools,
            "plan": asdict(self._plans[self._place]),
            "weakest": self._weakest,
        }

    def begin(self, group: Group, default_folder: Path) -> None:
        """Collective. Give the run a name, unless it has one or a checkpoint that is loaded afterwards brings one."""
        proposed = group.broadcast(self._run or secrets.token_hex(6))
        self._run = self._run if self._plans else proposed
        self._folder = self._folder or default_folder
        self._spent_before = self.spent

    def forget_if_unspent(self) -> None:
        """A site that was restarted before the first checkpoint has no plans, so the others must plan anew with it."""
        if not self._steps_at_save and not self.spent:
            self.mark_finished()
            self._run, self._plans, self._sites, self._pools, self._ledger = "", [], [], [], None
            self._weakest = []

    def adopt_an_abandoned_run(self, group: Group, sampling: Sampling, steps: int, head_weights: int) -> bool:
        """For sites that start without a checkpoint: go on with the ledger of the same run, if it died. Collective."""
        if self._plans or self._folder is None:
            return False
        devices, site = _devices_in(group), _fingerprints_in(group)[group.rank : group.rank + 1]
        states = devices.broadcast([] if devices.rank else unfinished.abandoned(self._folder, group.rank, *site))
        same = [state for state in states if self._would_plan(state, group, (sampling, steps, head_weights))]
        runs = group.all_gather(same[0]["run"] if same else None)
        if same and len(set(runs)) == 1:
            self.load(same[0] | {"ledger_dir": self._folder, "caveats": self.caveats})
            notify(
                f"DPSGD goes on with the ledger of the run {self._run}, which died without a checkpoint. Its steps "
                "reached the other sites, so they count."
            )
            return True
        # Without a roster this site may have had another rank.
        if states := states or (not site and unfinished.abandoned(self._folder)):
            died = f"The run {states[0]['run']} in {self._folder} died, and its steps reached the other sites."
            if site:  # Otherwise a peer could break off one run after another, and get a new budget each time.
                raise UsageError(
                    f"{died} This run cannot go on with its ledger. Resume that run at all sites as it was, or choose "
                    "another DPSGD(ledger_dir=...) for a new run, whose ε adds to it."
                )
            notify(f"{died} This run cannot go on with its ledger, so their ε add up.")
        return False

    def _would_plan(self, state: dict[str, Any], group: Group, wanted: tuple[Sampling, int, int]) -> bool:
        options = self.options
        theirs = (len(state["plans"]), state["epsilon"], state["delta"], state["secure"], state.get("pretrained", []))
        ours = (group.size, options.budget.epsilon, options.budget.delta, options.secure, self.pretrained)
        if theirs != ours or state.get("sites", []) != _fingerprints_in(group):
            return False
        plan = Plan.from_json(state["plans"][group.rank])
        return (plan.sampling, plan.steps, plan.head_weights, plan.max_grad_norm) == (*wanted, options.max_grad_norm)

    def mark_unfinished(self, session: ExitStack) -> None:
        if self._ledger is not None and self._ledger.path is not None:
            self._marker = unfinished.Marker(self._ledger.path, self.state(), session)

    def mark_finished(self) -> None:
        if self._marker is not None:
            self._marker.remove()

    def open(self, group: Group, sampling: Sampling, steps: int, head_weights: int) -> tuple[Plan, Ledger]:
        """Calibrate the noise for a new run, or check that an old one can go on. Collective."""
        assert self._folder is not None
        options, is_new = self.options, not self._plans
        with group.failing_together():
            if not re.fullmatch("[0-9a-f]{12}", self._run):
                raise UsageError(f"{self._run!r}, from rank 0 or a checkpoint, is not the name of a DP-SGD run.")
            if is_new and self._spent_before:
                raise BudgetExceededError(
                    "This DPSGD has already spent from its budget in other processes. Resume that run with ckpt_path=. "
                    "Another run needs a new DPSGD, and their ε add up."
                )
            own = (
                Plan.calibrated(options.budget, sampling, steps, options.max_grad_norm, head_weights)
                if is_new
                else None
            )
            places = list(range(group.size)) if is_new else self._places_of(group)
        if own is not None:
            self._plan_together(group, own)
        place = self._place = places[group.rank]
        plan = self._plans[place]
        self._share_the_guarantee(group)
        pool = self._pool(group, plan, places) if options.pooled else None
        # A site's first device records the draws of all its devices, and nothing leaves the site past it.
        path = None if _devices_in(group).rank else self._folder.absolute() / f"{self._run}.rank{place}.jsonl"
        with group.failing_together(private=bool(self._sites)):  # These messages name this site's folders.
            if not is_new and path is not None and not path.exists():
                raise UsageError(
                    f"The ledger {path} is missing, so the steps taken after the last checkpoint are unknown. "
                    "Pass the folder that holds it as DPSGD(ledger_dir=...)."
                )
            if (plan.sampling, plan.max_grad_norm) != (sampling, options.max_grad_norm):
                raise UsageError(
                    f"This DP-SGD run was planned for {plan.sampling} and max_grad_norm={plan.max_grad_norm:g}. Keep "
                    "the data, the patients, the batch size and the clipping as they were, or start a new run with a "
                    "new DPSGD."
                )
            self._ledger = Ledger(options.budget, path, secure=options.secure, pool=pool)
            self._pools = [[terms.sites, terms.colluding] for terms in self._ledger.terms]
            if path is not None and self.steps_taken < self._steps_at_save:
                raise UsageError(f"The ledger {path} is older than the checkpoint. Restore its latest version.")
            if path is not None and options.cohort is not None:
                spending = spending_of(self._plans, options.budget, place, pooled=options.pooled)
                self._ledger.charge_to(Reservation(options.cohort, spending, run_among(self._run, self._sites), place))
        # If the ranks are killed before they report, their parent process assumes that the whole budget is spent.
        self._reported.spent = options.budget.epsilon
        return plan, self._ledger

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
        self._plans, self._sites = plans, _fingerprints_in(group)

    def _places_of(self, group: Group) -> list[int]:
        """For each rank, the number of its plan and of its ledger."""
        if bool(self._pools) != self.options.pooled:
            raise UsageError(f"This DP-SGD run was planned with pooled={bool(self._pools)}. Resume it so.")
        present = _fingerprints_in(group)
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

    def _pool(self, group: Group, plan: Plan, places: list[int]) -> pooling.Pool:
        assert isinstance(group, SiteGroup)
        settings = {"method": "DP-SGD", **vars(self.options.budget), "secure": self.options.secure}
        settings |= asdict(plan) | asdict(plan.sampling)
        settings["units"] = sum(self._plans[place].sampling.records for place in places)
        return group.pool({name: value for name, value in settings.items() if name not in ("sampling", "records")})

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
            "sites": self._sites,
            "pools": self._pools,
            "weakest": self._weakest,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise UsageError(f"The checkpoint's DP-SGD state has format {state['format']}. Upgrade lightning-wgt.")
        if state["run"] != self._run:
            self._ledger, self._place = None, 0
        self._weakest = state.get("weakest", [])
        self._run, self._steps_at_save = state["run"], state["steps"]
        self._guarantee = (Budget(state["epsilon"], state["delta"]), state["secure"])
        self.caveats, self.pretrained = set(state.get("caveats", ())), state.get("pretrained", [])
        self._sites, self._pools = state.get("sites", []), state.get("pools", [])
        self._folder = self.options.folder or Path(state["ledger_dir"])
        self._plans = [Plan.from_json(fields) for fields in state["plans"]]
        self._reported.spent = max(state["spent"], self.spent)


def _devices_in(group: Group) -> Group:
    return group.devices if isinstance(group, SiteGroup) else SingleProcess()


def _fingerprints_in(group: Group) -> list[str]:
    return group.roster.fingerprints if isinstance(group, SiteGroup) else []
