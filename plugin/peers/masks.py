"""A sum over the sites that reveals nothing else of what each added: secure aggregation with pairwise masks."""

import hashlib
import itertools
import json

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from lightning_wgt.errors import PeerError
from lightning_wgt.peers.group import Group
from lightning_wgt.peers.identity import Identity, is_signed_by

_CHECK_WORDS = 2
"""Zeros that are added up with every share. They stay zero only if the masks cancel."""


class Masks:
    """Collective. Each pair of sites makes a secret of its own, which lives only in this object.

    Guarantee: to all who lack a pair's secret, the shares of the honest sites look like uniform random numbers, except
    for their sum. Even that is revealed only if every honest site gave the same `context` to the same call of `total`.
    No mask is used twice, because its key holds the number of the call, and a new object has new secrets.

    Assumes: the roster's certificates are those of the sites, and an honest site keeps its key secret.
    """

    def __init__(self, identity: Identity, group: Group) -> None:
        self._group, self._calls = group, itertools.count()
        own, roster = X25519PrivateKey.generate(), identity.roster

        def signed_part(rank: int, key: bytes) -> bytes:
            return f"lightning-wgt mask key {roster.digest} {rank} ".encode() + key

        public = own.public_key().public_bytes_raw()
        self._secrets: dict[int, bytes] = {}
        offers = group.all_gather_bytes(public + identity.sign(signed_part(group.rank, public)))
        self._keys = hashlib.sha256(b"".join(offer[: len(public)] for offer in offers)).hexdigest()
        for peer, offer in enumerate(offers):
            key, signature = offer[: len(public)], offer[len(public) :]
            if not is_signed_by(roster.cards[peer], signed_part(peer, key), signature):
                raise PeerError(f"The key for masks that came from {group.name_of(peer)} does not have its signature.")
            if peer != group.rank:
                self._secrets[peer] = own.exchange(X25519PublicKey.from_public_bytes(key))

    def total(self, share: NDArray[np.int64], context: str, bits: int) -> NDArray[np.int64]:
        """Collective. The sum of the sites' shares, modulo 2 to the power of `bits`, as signed numbers."""
        words = np.append(share, np.zeros(_CHECK_WORDS, np.int64)).astype(f"<i{bits // 8}")
        info = json.dumps(["lightning-wgt mask", self._keys, next(self._calls), context, share.shape, bits]).encode()
        for peer, secret in self._secrets.items():
            key = HKDF(hashes.SHA256(), 32, None, info).derive(secret)
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(words.nbytes))
            (np.add if self._group.rank < peer else np.subtract)(words, np.frombuffer(stream, words.dtype), out=words)
        self._group.sum_in_place(torch.from_numpy(words))
        if words[-_CHECK_WORDS:].any():
            raise PeerError(
                "The sites' masks do not cancel, so they did not answer the same question. Nothing was revealed."
            )
        return words[:-_CHECK_WORDS].astype(np.int64).reshape(share.shape)
