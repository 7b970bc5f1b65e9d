"""A site's card, and the roster: the cards of all sites that train together. Neither holds a secret."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from lightning_wgt.errors import UsageError
from lightning_wgt.files import make_folder, write_file

FORMAT = 1
CARD = "card.json"
MOST_SITES = 256
_LONGEST_NAME, _LARGEST_FILE = 64, 2**20
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]{0,252})):([0-9]{1,5})", re.IGNORECASE)
_Content = TypeVar("_Content")


def host_and_port(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if found is None or not 0 < int(found[3]) < 2**16:
        raise UsageError(f"{address!r} is not an address. Write HOST:PORT, such as ml.example.org:7443 or [::1]:7443.")
    return found[1] or found[2], int(found[3])


@dataclass(frozen=True)
class Card:
    name: str
    address: str | None
    """Where the other sites dial this one. A site without an address only dials out."""
    certificate: str
    """Self-signed, in PEM."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", unicodedata.normalize("NFC", self.name).strip())
        if not (0 < len(self.name) <= _LONGEST_NAME and self.name.isprintable()):
            raise UsageError(f"A site's name has 1 to {_LONGEST_NAME} printable characters, unlike {self.name[:80]!r}.")
        if self.address is not None and host_and_port(self.address)[0] in ("0.0.0.0", "::"):
            raise UsageError(f"Nobody can dial {self.address}. Give the address at which the other sites reach yours.")
        if not isinstance(self.parsed.public_key(), ec.EllipticCurvePublicKey):
            raise ValueError("its certificate has another kind of key")

    @property
    def parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())

    @property
    def fingerprint(self) -> str:
        return self.parsed.fingerprint(hashes.SHA256()).hex()

    @classmethod
    def load(cls, path: Path) -> "Card":
        """From a card's file, or from the folder that holds it."""
        return _read(path / CARD if path.is_dir() else path, "a site's card", cls._from_json)

    def save(self, path: Path) -> None:
        write_file(path, json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode(), public=True)

    @classmethod
    def _from_json(cls, fields: dict[str, Any]) -> "Card":
        return cls(fields["name"], fields["address"], fields["certificate"])


@dataclass(frozen=True)
class Roster:
    """A site's rank is its place in the order of the names, so the same cards always give the same roster."""

    cards: Sequence[Card]
    colluding: int = 1
    """How many sites may act together against another one, under pooled noise."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cards", tuple(sorted(self.cards, key=lambda card: card.name)))
        if not 2 <= (size := len(self.cards)) <= MOST_SITES:
            raise UsageError(f"A roster has 2 to {MOST_SITES} sites, not {size}. Give the card of each site.")
        unique: dict[str, list[Any]] = {
            "name": [card.name.casefold() for card in self.cards],
            "key": [card.parsed.public_key().public_numbers() for card in self.cards],  # type: ignore[union-attr]
            "address": [card.address.lower() if card.address else card for card in self.cards],
        }
        for what, values in unique.items():
            for place, value in enumerate(values):
                if (first := values.index(value)) < place:
                    raise UsageError(
                        f"The sites {self.names[first]!r} and {self.names[place]!r} have the same {what}. Give each "
                        "card once, and let each site make its own with `lightning-wgt site init`."
                    )
        if not self.listeners:
            raise UsageError("No site has an address, so none can be dialled. At least one needs --address.")
        if type(self.colluding) is not int or not 1 <= self.colluding < size:
            raise UsageError(f"colluding must be from 1 to {size - 1} for {size} sites, not {self.colluding!r}.")

    @property
    def names(self) -> list[str]:
        return [card.name for card in self.cards]

    @property
    def fingerprints(self) -> list[str]:
        return [card.fingerprint for card in self.cards]

    @property
    def listeners(self) -> list[int]:
        """The ranks that have an address. Each of them has a link to every site."""
        return [rank for rank, card in enumerate(self.cards) if card.address]

    def dials(self, rank: int, peer: int) -> bool:
        """Whether the link between these two is opened by `rank`."""
        return bool(self.cards[peer].address) and (peer < rank or not self.cards[rank].address)

    def has_link(self, first: int, second: int) -> bool:
        return self.dials(first, second) or self.dials(second, first)

    @property
    def members_digest(self) -> str:
        """What ledgers and checkpoints know the roster by. It leaves out the addresses, which may change."""
        return _digest([self.colluding, [(card.name, card.fingerprint) for card in self.cards]])

    @property
    def digest(self) -> str:
        return _digest([self.members_digest, [card.address for card in self.cards]])

    @classmethod
    def load(cls, path: Path) -> "Roster":
        return _read(path, "a roster", lambda own: cls(list(map(Card._from_json, own["sites"])), own["colluding"]))

    def save(self, path: Path) -> None:
        """Another roster in `path` is never replaced, since checkpoints and ledgers may rest on it."""
        content = {"format": FORMAT, "colluding": self.colluding, "sites": list(map(asdict, self.cards))}
        text = json.dumps(content, indent=1).encode()
        if path.exists() and (path.is_dir() or path.read_bytes() != text):
            raise UsageError(f"{path} exists, and nothing was changed. Choose another file for the roster.")
        make_folder(path.absolute().parent)
        write_file(path, text, public=True)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _read(path: Path, what: str, build: Callable[[Any], _Content]) -> _Content:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MB")
        fields = json.loads(path.read_bytes())
        if not isinstance(fields["format"], int):
            raise ValueError(f"its format must be a whole number, not {fields['format']!r}")
        if fields["format"] > FORMAT:
            raise ValueError(f"it has format {fields['format']}, which needs a newer lightning-wgt")
        return build(fields)
    except OSError as error:
        raise UsageError(f"Cannot read {path} as {what}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UsageError(f"{path} is not {what} as `lightning-wgt site` writes it: {cause}.") from error
