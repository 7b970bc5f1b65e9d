"""The settings of a run of Private Evolution."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.synthesis.generators import Warp
from lightning_wgt.synthesis.spaces.embedders import Embedder
from lightning_wgt.synthesis.spaces.networks import chosen_networks, name_of

_CHOICES = {
    "votes": ("guided", "counts"),
    "noise": ("gaussian", "laplace"),
    "projection": ("simplex", "threshold", "bounded_lipschitz"),
    "selection": ("sample", "rank"),
}
_FOR_COUNTS_ONLY = ("noise", "projection", "threshold", "scales", "lookahead", "top_k", "selection")


@dataclass(frozen=True)
class Method:
    """See `synthesize` for each field."""

    generator: Any = field(default_factory=Warp)
    embedder: str | Embedder = "dct"
    votes: str = "guided"
    rounds: int | None = None
    population: int | None = None
    images: int | None = None
    noise: str = "gaussian"
    projection: str = "simplex"
    threshold: float = 2.0
    scales: Sequence[float] | None = None
    lookahead: int = 0
    top_k: int = 1
    selection: str = "sample"
    pretrained: Any = False
    """Any `Choice`, which is then kept as the tuple of `chosen_networks`."""
    steps: int | None = None
    effort: float | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Method":
        """None stands for an option's default."""
        if unknown := sorted(options.keys() - cls.__dataclass_fields__.keys()):
            raise UsageError(
                f"There is no option {unknown[0]!r}. The method's options are {', '.join(cls.__dataclass_fields__)}."
            )
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        object.__setattr__(self, "pretrained", chosen_networks(self.pretrained))
        if self.pretrained and self.embedder != "dct":
            raise UsageError("With pretrained= the votes are taken in its networks' features. Leave out embedder=.")
        for name in ("steps", "effort"):
            if getattr(self, name) is not None and not self.moves_by_gradients:
                raise UsageError(f"{name}= needs pretrained= and guided votes, which move images by gradient steps.")
        if self.effort is not None:
            if isinstance(self.effort, bool) or not isinstance(self.effort, Real) or not 0.01 <= self.effort <= 100:
                raise UsageError(f"effort must be a number from 0.01 to 100, not {self.effort!r}.")
            object.__setattr__(self, "effort", float(self.effort))
        for name in ("rounds", "population", "images", "top_k", "steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_count("lookahead", self.lookahead, minimum=0)
        if not 0 <= self.threshold < float("inf"):
            raise UsageError(f"threshold must be a finite number of at least 0, not {self.threshold!r}.")
        if self.scales is not None and not (len(self.scales) and all(0 < scale <= 1 for scale in self.scales)):
            raise UsageError(f"scales must be a list of numbers in (0, 1], not {self.scales!r}.")
        # NumPy's numbers could not be written into the release.
        for name in ("rounds", "population", "images", "top_k", "lookahead", "threshold", "scales", "steps"):
            object.__setattr__(self, name, _plain(getattr(self, name)))
        for name in _FOR_COUNTS_ONLY if self.votes == "guided" else ():
            if getattr(self, name) != getattr(Method, name):
                raise UsageError(
                    f"{name}={getattr(self, name)!r} needs votes='counts'. Guided votes take no such option."
                )

    @property
    def moves_by_gradients(self) -> bool:
        return bool(self.pretrained) and self.votes == "guided"

    @property
    def engine(self) -> str:
        return "pretrained" if self.moves_by_gradients else self.votes

    def public_description(self) -> dict[str, Any]:
        """What the release states. A model's or a pool's name may be a path, so only its kind is given."""
        embedder = self.embedder if self.embedder in ("dct", "pixels") else "a model"
        described = {**vars(self), "generator": type(self.generator).__name__, "embedder": embedder}
        described["pretrained"] = [name_of(chosen) for chosen in self.pretrained]
        return {
            name: _plain(value)
            for name, value in described.items()
            if self.votes == "counts" or name not in _FOR_COUNTS_ONLY
        }

    def cache_key(self) -> dict[str, Any]:
        """Enough to notice that a cached release was made in another way. It stays in the private cache."""
        set_by_the_run = ("classes", "image_shape", "label")
        settings = {
            name: _plain(value)
            for name, value in getattr(self.generator, "__dict__", {}).items()
            if type(self.generator).__module__.startswith("lightning_wgt")
            and name[0] != "_"
            and name not in set_by_the_run
        }
        name = getattr(self.embedder, "__name__", type(self.embedder).__name__)
        embedder = self.embedder if isinstance(self.embedder, str) else name
        return self.public_description() | {"embedder": embedder, "generator settings": settings}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, str | int | float | dict) else type(value).__name__
