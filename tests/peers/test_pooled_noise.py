"""What the other sites see of one site's answer, over real links."""

import json
import math
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_all_refused, by_dp_accounting, in_threads, roster_of

from lightning_wgt import UsageError
from lightning_wgt.peers.tls.group import LinkedGroup
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import about_pooled_noise

BUDGET, EVENT, CLIP, SIZE = Budget(8.0, 1e-5), GaussianEvent(3.0), 0.5, 40_000


@pytest.fixture
def sent(monkeypatch):
    """For each rank, the words that it handed to the sum."""
    seen, add_up = {}, LinkedGroup.sum_in_place

    def listening(group, tensor):
        seen.setdefault(group.rank, []).append(tensor.numpy()[:-2].copy())
        add_up(group, tensor)

    monkeypatch.setattr(LinkedGroup, "sum_in_place", listening)
    return seen


def mechanism(group, event=EVENT, clip=CLIP):
    ledger = Ledger(BUDGET, Path(f"ledgers/{group.rank}/ledger.jsonl"), pool=group.pool({"method": "a test"}))
    return Mechanism(event, clip, ledger, NoiseSource())


def value_at(rank):
    return np.linspace(-50, 50, SIZE) * (rank + 1)


def assert_uniform(words):
    octets = words.view(np.uint8).reshape(len(words), -1)
    assert all(stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-7 for column in octets.T)


@pytest.mark.parametrize(("units", "width"), [(1000, 4), (math.inf, 8)])
def test_a_masked_share_is_uniform_and_the_total_is_right(sent, units, width):
    totals = in_threads(
        roster_of("."),
        lambda group: mechanism(group).release("step", torch.tensor(value_at(group.rank)), units=units).numpy(),
    )
    assert all(np.array_equal(total, totals[0]) for total in totals)
    noise = totals[0] - sum(map(value_at, range(3)))
    assert stats.kstest(noise / (3.0 * CLIP * math.sqrt(3 / 2)), "norm").pvalue > 1e-4
    assert sent[0][0].itemsize == width
    for words in (sent[0][0], sent[0][0] + sent[1][0]):
        assert_uniform(words)
    with pytest.raises(AssertionError):
        assert_uniform(sent[0][0] + sent[1][0] + sent[2][0])


@pytest.mark.parametrize("colluding", [1, 3, 4])
def test_the_noise_that_colluders_cannot_take_out_is_what_the_ledger_says(colluding):
    sites = roster_of(".", [True] + [False] * 4, colluding)
    total = in_threads(
        sites, lambda group: mechanism(group).release_once("votes", lambda: torch.tensor(value_at(group.rank))).numpy()
    )[0]
    ledgers = [Ledger.copy_of(Path(f"ledgers/{rank}/ledger.jsonl")) for rank in range(5)]
    theirs = [ledger.result("votes") for ledger in ledgers[:colluding]]
    left = (
        total - sum(share.steps * share.deviation / 1024 for share in theirs) - sum(map(value_at, range(colluding, 5)))
    )
    ((_, event),) = ledgers[-1].entries
    assert left.std() == pytest.approx(event.noise_multiplier * CLIP, rel=0.015)
    assert theirs[0].deviation * math.sqrt(5 - colluding) >= event.noise_multiplier * CLIP
    assert ledgers[-1].terms[0].colluding == colluding
    assert stat.S_IMODE(Path("ledgers/0/ledger.jsonl").stat().st_mode) == 0o600
    assert "int64" not in ledgers[0].public_text()


def twice(group):
    asked = mechanism(group)
    return [asked.release_once("votes", lambda: torch.tensor(value_at(group.rank))).numpy() for _ in range(2)]


def test_a_stored_share_is_sent_again_under_new_masks_and_spends_nothing(sent):
    sites = roster_of(".")
    first, again = in_threads(sites, twice), in_threads(sites, twice)
    assert all(np.array_equal(total, first[0][0]) for totals in first + again for total in totals)
    assert len(Ledger.copy_of(Path("ledgers/0/ledger.jsonl")).entries) == 1
    assert len(sent[0]) == 4
    for later in range(4):
        for earlier in range(later):
            assert_uniform(sent[0][later] - sent[0][earlier])


def test_a_stored_share_never_meets_new_noise_from_a_site_that_lost_its_ledger(sent):
    sites = roster_of(".")
    in_threads(sites, twice)
    shutil.rmtree("ledgers/2")
    sent.clear()
    assert_all_refused(in_threads(sites, twice)[:2], "no longer has its part")
    assert not sent.keys() & {0, 1}


@pytest.mark.slow
def test_a_share_is_not_sent_into_another_roster():
    first = in_threads(roster_of("three"), twice)
    later = in_threads(roster_of("two", (True, False)), twice)
    ledger = Ledger.copy_of(Path("ledgers/0/ledger.jsonl"))
    assert (len(ledger.entries), [len(terms.sites) for terms in ledger.terms]) == (2, [3, 2])
    noises = [totals[0][0] - sum(map(value_at, range(len(totals)))) for totals in (first, later)]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.03
    with pytest.raises(UsageError, match="with and without pooled"):
        Ledger(BUDGET, Path("ledgers/0/ledger.jsonl"))


def test_sites_that_add_less_noise_than_another_learn_nothing_of_its_share(sent):
    def work(group):
        return (
            mechanism(group, clip=CLIP if group.rank == 2 else CLIP / 1000)
            .release("step", torch.tensor(value_at(group.rank)))
            .numpy()
        )

    assert_all_refused(in_threads(roster_of("."), work), "do not cancel")
    assert_uniform(sent[0][0] + sent[1][0] + sent[2][0])


def test_a_relay_cannot_swap_the_key_for_masks(monkeypatch, sent):
    send = LinkedGroup._send

    def tampering(group, peer, content, *tag):
        is_key = group.rank == 0 and bytes(content[32:33]) == b"\x30" and 100 <= len(content) <= 104
        send(group, peer, bytes(range(32)) + content[32:] if is_key else content, *tag)

    monkeypatch.setattr(LinkedGroup, "_send", tampering)
    results = in_threads(
        roster_of(".", (True, False, False)), lambda group: mechanism(group).release("step", torch.ones(1)).numpy()
    )
    assert_all_refused(results, "does not have its signature")
    assert not sent.keys() & {1, 2}


def test_laplace_noise_and_unlike_settings_are_refused():
    sites = roster_of(".", (True, False))
    assert_all_refused(in_threads(sites, lambda group: mechanism(group, LaplaceEvent(1.0))), "cannot be pooled")
    assert_all_refused(in_threads(sites, lambda group: group.pool({"epsilon": group.rank})), "epsilon is 0 on site A")


def test_the_statement_gives_the_epsilon_that_is_left_if_more_sites_collude():
    def steps(factor):
        return {GaussianEvent(6.0 * factor, 0.2): 50}

    text = about_pooled_noise(list("ABCDEFGH"), 2, Budget(1.0, 1e-5), steps(1))
    assert "8 sites: A, B, C" in text
    assert "at most 2 of them" in text
    stated = [json.loads(figure) for figure in re.findall(r"ε = ([\d.]+\d)", text)]
    exact = [by_dp_accounting(steps(math.sqrt(honest / 6))) for honest in (5, 1)]
    assert stated == pytest.approx(exact, abs=0.02)
    assert all(one >= other for one, other in zip(stated, exact, strict=True))
