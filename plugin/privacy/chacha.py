"""The ChaCha20 stream (RFC 8439), computed on the device that needs it.

A block of 64 bytes follows from the key and the block's number alone, so a device computes many blocks at once. The
nonce is zero, because each key serves one stream.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from lightning_wgt.devices import sent_to
from lightning_wgt.errors import notify

WORDS_IN_A_BLOCK = 8
_CONSTANTS = b"expand 32-byte k"
_Method = Callable[[bytes, int, int, torch.device], torch.Tensor]

CUDA_SOURCE = """
template <typename T> void chacha_mix(T& a, T& b, T& c, int turn) {
    a += b; c ^= a; c = (c << turn) | (c >> (32 - turn));
}
template <typename T> void chacha_quarter(T& a, T& b, T& c, T& d) {
    chacha_mix(a, b, d, 16); chacha_mix(c, d, b, 12); chacha_mix(a, b, d, 8); chacha_mix(c, d, b, 7);
}
template <typename T> void chacha_block(
    T number, T k0, T k1, T k2, T k3, T& w0, T& w1, T& w2, T& w3, T& w4, T& w5, T& w6, T& w7
) {
    typedef unsigned long long Word;
    const Word start[8] = {
        0x3320646e61707865ULL, 0x6b20657479622d32ULL, Word(k0), Word(k1), Word(k2), Word(k3), Word(number), 0ULL
    };
    unsigned int x[16];
    Word w[8];
    for (int i = 0; i < 16; i++) x[i] = (unsigned int)(start[i / 2] >> (32 * (i % 2)));
    for (int rounds = 0; rounds < 20; rounds += 2) {
        chacha_quarter(x[0], x[4], x[8], x[12]); chacha_quarter(x[1], x[5], x[9], x[13]);
        chacha_quarter(x[2], x[6], x[10], x[14]); chacha_quarter(x[3], x[7], x[11], x[15]);
        chacha_quarter(x[0], x[5], x[10], x[15]); chacha_quarter(x[1], x[6], x[11], x[12]);
        chacha_quarter(x[2], x[7], x[8], x[13]); chacha_quarter(x[3], x[4], x[9], x[14]);
    }
    for (int i = 0; i < 16; i++) x[i] += (unsigned int)(start[i / 2] >> (32 * (i % 2)));
    for (int i = 0; i < 8; i++) w[i] = Word(x[2 * i]) | (Word(x[2 * i + 1]) << 32);
    w0 = w[0]; w1 = w[1]; w2 = w[2]; w3 = w[3]; w4 = w[4]; w5 = w[5]; w6 = w[6]; w7 = w[7];
}
"""


def keystream(key: bytes, first: int, blocks: int, device: torch.device) -> torch.Tensor:
    """So many `blocks` of the stream, from the one numbered `first`, as signed words of 64 bits."""
    return _method_for(device)(key, first, blocks, device)


@cache
def _method_for(device: torch.device) -> _Method:
    if device.type == "cpu":
        return by_openssl
    # A fault in a driver's compiler would give noise that looks right and is not, so each method is checked once.
    trial = bytes(range(224, 256)), 2**31 - 500, 1000
    for method in [by_one_kernel] * (device.type == "cuda") + [by_tensor_operations]:
        try:
            if method(*trial, device).cpu().equal(by_openssl(*trial, torch.device("cpu"))):
                return method
            cause = "its result is wrong"
        except RuntimeError as error:
            cause = str(error)[-200:]
        notify(f"The noise on {device} is drawn in a slower way, because ChaCha20 {method.__name__} fails: {cause}")
    return by_openssl


def by_openssl(key: bytes, first: int, blocks: int, device: torch.device) -> torch.Tensor:
    words = np.empty(WORDS_IN_A_BLOCK * blocks, dtype="<i8")
    cipher = Cipher(ChaCha20(key, first.to_bytes(16, "little")), mode=None)
    cipher.encryptor().update_into(bytes(words.nbytes), words.data.cast("B"))
    return sent_to(torch.from_numpy(words), device)


def by_one_kernel(key: bytes, first: int, blocks: int, device: torch.device) -> torch.Tensor:
    """Each block stays in a thread's registers. Tensor operations would pass over the GPU's memory 500 times."""
    parts: dict[str, Any] = {f"k{place}": part for place, part in enumerate(np.frombuffer(key, "<i8").tolist())}
    # The kernel gets these arguments by position, and torch compiles it only once.
    kernel = torch.cuda.jiterator._create_multi_output_jit_fn(CUDA_SOURCE, WORDS_IN_A_BLOCK, **parts)
    return torch.stack(kernel(torch.arange(first, first + blocks, device=device)), dim=1).flatten()


def by_tensor_operations(key: bytes, first: int, blocks: int, device: torch.device) -> torch.Tensor:
    fixed = torch.from_numpy(np.frombuffer(_CONSTANTS + key + bytes(16), "<i4").copy())
    start = sent_to(fixed, device)[:, None].repeat(1, blocks)
    numbers = torch.arange(first, first + blocks, device=device)
    start[12:14] = numbers.view(torch.int32).view(blocks, 2).T
    # Each of the state's four rows is one tensor, so a round treats its four columns at once.
    rows = list(start.clone().view(4, 4, blocks))
    for shift in (-1, 1) * 10:
        a, b, c, d = rows
        for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            mixed.bitwise_xor_(total.add_(term))
            high = (mixed >> (32 - turn)) & (2**turn - 1)  # Shifting a signed number brings in copies of its sign.
            mixed.bitwise_left_shift_(turn).bitwise_or_(high)
        rows = [a, b.roll(shift, 0), c.roll(2, 0), d.roll(-shift, 0)]  # The diagonals become columns, or back.
    return (torch.cat(rows) + start).T.flatten().view(torch.int64)
