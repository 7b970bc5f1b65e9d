"""One set of tests for every back end of `Group`."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import Failure, in_threads, on_ranks, roster_of

from lightning_wgt import UsageError
from lightning_wgt.peers import distributed
from lightning_wgt.peers.group import SingleProcess


def on_gloo(rank, check, by_nccl_rules):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    distributed._follows_nccl_rules = lambda: by_nccl_rules
    group = distributed.joined_processes()
    assert (group.rank, group.size, group.receives_early) == (rank, 3, not by_nccl_rules)
    with group.watched(timedelta(seconds=60)):
        return check(group)


BACK_ENDS = {
    "one process": lambda check: [check(SingleProcess())],
    "gloo": lambda check: on_ranks(3, on_gloo, check, False),
    "gloo under NCCL's rules": lambda check: on_ranks(3, on_gloo, check, True),
    "TLS": lambda check: in_threads(roster_of("."), check),
    "TLS through a relay": lambda check: in_threads(roster_of(".", (False, True, False)), check),
}


@pytest.fixture(params=BACK_ENDS)
def on_each_rank(request):
    return BACK_ENDS[request.param]


def plain_data(rank):
    return {"rank": rank, "text": "ε" * rank, (1, 2): [Path("a"), {3}, b"\0" * rank, None, 0.5]}


def values(group):
    last = group.size - 1
    assert group.all_gather(plain_data(group.rank)) == list(map(plain_data, range(group.size)))
    assert group.broadcast(plain_data(group.rank), last) == plain_data(last)
    assert group.all_gather_bytes(b"\0" * group.rank) == [b"\0" * rank for rank in range(group.size)]
    assert group.broadcast_bytes(b"ab" * (group.rank + 1), last) == b"ab" * group.size
    assert group.broadcast(torch.full((2,), group.rank + 0.5).bfloat16()).tolist() == [0.5, 0.5]
    group.barrier()
    return True


def test_values_and_bytes_reach_every_rank_unchanged(on_each_rank):
    assert all(on_each_rank(values))


def tensors(group):
    total, first = torch.tensor([1.0, group.rank]), torch.tensor([group.rank + 7])
    group.sum_in_place(total)
    group.broadcast_in_place(first)
    return total.tolist(), first.tolist()


@pytest.mark.slow
def test_sums_and_copies_of_tensors(on_each_rank):
    results = on_each_rank(tensors)
    assert results == [([len(results), sum(range(len(results)))], [7])] * len(results)


def messages(group):
    peers = [peer for peer in range(group.size) if peer != group.rank and group.has_link(group.rank, peer)]
    received = []
    for number, transport in enumerate([group, group, group.host_transport()]):
        inboxes = {peer: torch.zeros(3) for peer in peers}
        sends = {peer: torch.tensor([float(group.rank), peer, number]) for peer in peers}
        for wait in transport.post(5, sends, inboxes):
            wait()
        received.append([inbox.tolist() for inbox in inboxes.values()])
    return peers, received


@pytest.mark.slow
def test_posted_messages_reach_their_peer_in_order(on_each_rank):
    results = on_each_rank(messages)
    for rank, (peers, received) in enumerate(results):
        assert bool(peers) == (len(results) > 1)
        assert received == [[[peer, rank, n] for peer in peers] for n in range(3)]


def failures(group):
    def last_rank_fails(private):
        with group.failing_together(private=private):
            if group.rank == group.size - 1:
                raise UsageError("smith.dcm is damaged")

    attempts = [
        lambda: last_rank_fails(private=False),
        lambda: last_rank_fails(private=True),
        lambda: group.require_same("settings", {"same": 1, "size": group.rank // 2}),
        lambda: group.broadcast(object()),
    ]
    found = []
    for attempt in attempts:
        try:
            attempt()
            found.append("")
        except UsageError as error:
            found.append(Failure(error).message)
    return [text.replace("site A", "rank 0").replace("site C", "rank 2") for text in found]


def test_all_ranks_fail_together_and_a_private_message_stays_on_its_rank(on_each_rank):
    *others, last = results = on_each_rank(failures)
    assert last[:2] == ["smith.dcm is damaged"] * 2
    for shared, private, _, _ in others:
        assert shared == "On rank 2: smith.dcm is damaged"
        assert private == "On rank 2: it could not use its own data. See its log."
    for _, _, mismatch, unpicklable in results:
        assert ("size is 0 on rank 0 and 1 on rank 2" in mismatch) == bool(others)
        assert ("nothing from a peer is unpickled" in unpicklable) == bool(others)
