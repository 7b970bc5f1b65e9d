"""A site's secret key. It proves the site's name in TLS, and signs the keys from which its masks are made."""

import os
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.peers.roster import CARD, Card, Roster

KEY = "key.pem"
HOST_NAME = "site.lightning-wgt.invalid"
"""The name in every certificate. A dialler trusts one certificate only, so the name need not tell sites apart."""
_SIGNATURE = ec.ECDSA(hashes.SHA256())


def create_identity(folder: Path, name: str, address: str | None) -> Card:
    key = ec.generate_private_key(ec.SECP256R1())
    card = Card(name, address, _certificate_of(key))
    if (folder / KEY).exists() or (folder / CARD).exists():
        raise UsageError(
            f"{folder} already holds a site's key or card, and nothing was changed. Choose another folder."
        )
    make_folder(folder)
    write_file(folder / KEY, _as_pem(key))
    card.save(folder / CARD)
    return card


@dataclass(frozen=True)
class Identity:
    """One site of a roster, with its secret key."""

    roster: Roster
    rank: int
    key: ec.EllipticCurvePrivateKey = field(repr=False)

    @classmethod
    def load(cls, folder: Path, roster: Roster) -> "Identity":
        try:
            key = serialization.load_pem_private_key((folder / KEY).read_bytes(), None)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"{folder} holds no readable {KEY}. Give the folder that `lightning-wgt site init` wrote at this site."
            ) from error
        if os.name == "posix" and (folder / KEY).stat().st_mode & 0o077:
            notify(f"Other users can read {folder / KEY}, and so act as this site. Run chmod 600 on it.")
        name = Card.load(folder / CARD).name
        for rank, card in enumerate(roster.cards):
            if card.name == name and card.parsed.public_key() == key.public_key():
                assert isinstance(key, ec.EllipticCurvePrivateKey)
                return cls(roster, rank, key)
        raise UsageError(
            f"The roster has no site {name!r} with the key in {folder}. It lists {', '.join(roster.names)}. Give the "
            "identity whose card went into the roster, or agree on a new roster with this card."
        )

    @property
    def card(self) -> Card:
        return self.roster.cards[self.rank]

    @property
    def key_as_pem(self) -> bytes:
        return _as_pem(self.key)

    def sign(self, content: bytes) -> bytes:
        return self.key.sign(content, _SIGNATURE)


def is_signed_by(card: Card, content: bytes, signature: bytes) -> bool:
    key = card.parsed.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    try:
        key.verify(signature, content, _SIGNATURE)
    except InvalidSignature:
        return False
    return True


def _as_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _certificate_of(key: ec.EllipticCurvePrivateKey) -> str:
    """It never expires and can sign no other certificate: a key is withdrawn by taking it off the roster."""
    # TLS looks a trusted certificate up by its subject, so no two sites may share one.
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"lightning-wgt {secrets.token_hex(16)}")])
    validity = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
        .decode()
    )
