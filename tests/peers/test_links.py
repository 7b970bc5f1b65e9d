"""Links lose nothing when they are cut, and turn strangers and nonsense away."""

import logging
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_refused, in_threads, roster_of

from lightning_wgt import PeerError, Sites, UsageError
from lightning_wgt.peers.group import SingleProcess
from lightning_wgt.peers.identity import Identity, create_identity
from lightning_wgt.peers.roster import Roster, host_and_port
from lightning_wgt.peers.sites import Connection, identity_of, together
from lightning_wgt.peers.tls import link as link_module
from lightning_wgt.peers.tls.endpoint import dialled, grpc
from lightning_wgt.peers.tls.link import LARGEST_PACKET, Link, RefusedError
from lightning_wgt.peers.tls.streams import Hello


@given(st.lists(st.tuples(st.sampled_from(["send", "pass", "lose"]), st.booleans(), st.integers(0, 40)), max_size=60))
def test_whatever_is_lost_each_message_arrives_once_and_in_order(actions):
    ends, sent, received = (Link(), Link()), ([], []), ([], [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link_module, "_PIECE", 16)
        for action, side, size in [*actions, *[("pass", False, 0), ("pass", True, 0)] * 200]:
            if action == "send":
                sent[side].append(bytes([len(sent[side])]) * size)
                ends[side].send(0, 1, sent[side][-1])
            elif action == "pass":
                received[side].extend(message.content for message in ends[not side].read(ends[side].next_packet()))
            else:
                ends[side].next_packet()
                for end in ends:
                    end.start_stream()
    assert received == sent
    assert all(end.is_delivered for end in ends)


@given(st.binary(max_size=60))
def test_a_malformed_packet_leaves_the_link_as_it_was(noise):
    sender, receiver = Link(), Link()
    sender.send(0, 1, b"whole")
    packet = sender.next_packet()
    for bad in (packet[:-1], packet + b"\xff" + noise, b"\1" + packet[1:], noise[:7]):
        with pytest.raises(RefusedError):
            list(receiver.read(bad))
    assert [message.content for message in receiver.read(packet)] == [b"whole"]


def test_a_message_past_the_limit_is_refused_before_it_is_whole(monkeypatch):
    sender, receiver = Link(), Link()
    sender.send(0, 1, bytes(3 * 2**20))
    monkeypatch.setattr(link_module, "LARGEST_MESSAGE", 2**20 + 1)
    assert not list(receiver.read(sender.next_packet()))
    with pytest.raises(RefusedError, match="more than"):
        list(receiver.read(sender.next_packet()))


@contextmanager
def router(address, inner, *, cut_after):
    """Forwards a port, and drops each connection after some bytes. Yields all that passed, for each connection."""
    passed = []

    def pump(source, sink, seen):
        with suppress(OSError):
            while len(seen) < cut_after and (data := source.recv(2**16)):
                seen += data
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                outer = stack.enter_context(server.accept()[0])
                with suppress(ConnectionError):
                    ends = (outer, stack.enter_context(socket.create_connection(host_and_port(inner))))
                    passed.append(bytearray())
                    for pair in (ends, ends[::-1]):
                        threading.Thread(target=pump, args=(*pair, passed[-1]), daemon=True).start()
                    continue
                outer.close()

    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(host_and_port(address)))
        threading.Thread(target=accept, daemon=True).start()
        yield passed
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_large_sums_pass_a_router_that_keeps_dropping_the_connection_and_sees_only_ciphertext(monkeypatch):
    # If a cut takes the very last acknowledgement, the site that is left waits this long for it.
    monkeypatch.setattr("lightning_wgt.peers.tls.mailboxes._SECONDS_TO_DELIVER", 20)
    a, b = roster_of(".", (True, False))
    address = a._roster.cards[0].address
    inner = address.replace("127.0.0.1", "127.0.0.2")

    def work(group):
        group.all_gather("a patient's name" * 100)
        values = [torch.arange(500_000.0) + group.rank + number for number in range(4)]
        for tensor in values:
            group.sum_in_place(tensor)
        return [torch.equal(tensor, 2 * (torch.arange(500_000.0) + number) + 1) for number, tensor in enumerate(values)]

    with router(address, inner, cut_after=3_500_000) as passed:
        assert in_threads([Sites("roster.json", "A", listen=inner), b], work) == [[True] * 4] * 2
    assert len(passed) >= 4
    assert not any(b"patient" in seen for seen in passed)


def greeted(identity, *packets, hello=None):
    """What the first site answers, until it ends the stream. The stream is kept open from this side."""
    hello, done = hello or Hello.of(identity, "launch"), threading.Event()
    answered = threading.Event()

    def requests():
        yield hello if isinstance(hello, bytes) else hello.as_packet()
        answered.wait(20)
        yield from packets
        done.wait(20)

    answers, start = [], time.monotonic()
    with ExitStack() as ending, suppress(RefusedError), dialled(identity, 0, requests(), ending) as stream:
        for answer in stream:
            answers.append(answer)
            answered.set()
    answered.set()
    done.set()
    assert time.monotonic() - start < 15
    return answers


@pytest.mark.slow
def test_strangers_and_nonsense_are_turned_away_while_the_work_goes_on():
    sites = roster_of(".", (True, False, False))
    roster, member = sites[0]._roster, identity_of(sites[2])
    stranger = Roster([roster.cards[0], create_identity(Path("stranger"), "B", None)])
    joined, finished = threading.Event(), threading.Event()

    def work(group):
        joined.set()
        rounds = 0
        while not any(group.all_gather(finished.is_set())):
            rounds += 1
            time.sleep(0.01)
        return rounds, group._links._mailboxes.generation

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(in_threads, sites, work)
        try:
            assert joined.wait(30)
            assert greeted(Identity.load(Path("stranger"), stranger), hello=Hello("B", roster.digest, "launch")) == []
            with grpc.insecure_channel(roster.cards[0].address) as plain, pytest.raises(grpc.RpcError):
                list(plain.stream_stream("/lightning_wgt.Sites/Link")(iter([b"{}"]), timeout=10))
            with socket.create_connection(host_and_port(roster.cards[0].address)) as raw:
                raw.sendall(b"GET / HTTP/1.1\r\n\r\n")
            for hello, words in [
                (Hello("B", roster.digest, "launch"), "claims another name"),
                (Hello("C", "0" * 64, "launch"), "rosters differ"),
                (Hello("C", roster.digest, "launch", protocol=99), "versions"),
                (Hello("C", roster.digest, "launch"), "still connected"),
            ]:
                (answer,) = greeted(member, hello=hello)
                assert words in Hello.parse(answer).refusal
            for nonsense in (b"\x80\x04cos\nsystem\n", b"[" * 4000, bytes(LARGEST_PACKET + 1)):
                assert greeted(member, hello=nonsense) == []
        finally:
            finished.set()
        results = running.result()
    assert results == [(results[0][0], 0)] * 3
    assert results[0][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("packet", [b"short", struct.pack("<Q", 2**40), bytes(LARGEST_PACKET + 1)], ids=len)
def test_a_bad_packet_ends_its_stream_and_not_the_site(packet):
    a, b = roster_of(".", (True, False))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(together, a, "a test", lambda group: group.all_gather(group.rank))
        while not greeted(identity_of(b), packet):
            time.sleep(0.1)
        assert in_threads([b], lambda group: group.all_gather(group.rank)) == [waiting.result()] == [[0, 1]]


def test_differing_rosters_are_named_at_both_sites():
    a, _, _ = roster_of(".")
    replace(a._roster, colluding=2).save(Path("other.json"))
    results = in_threads([a, Sites("other.json", "B")], lambda group: None)
    assert_all_refused(results, "the rosters differ")
    assert {result.kind for result in results} == {"UsageError"}


@pytest.mark.slow
def test_a_site_says_whom_it_waits_for_even_without_a_link_to_it(caplog):
    roster_of(".", (True, False, False))
    sites = [Sites("roster.json", name, timeout=timedelta(seconds=seconds)) for name, seconds in (("A", 4), ("B", 30))]
    with caplog.at_level(logging.WARNING):
        results = in_threads(sites, lambda group: None)
    assert_all_refused(results, "Site A gave up waiting for C (it has not dialled in)")
    assert "Site B is waiting for A, which waits for C." in caplog.messages


def test_a_refusal_is_named_to_all_and_its_text_stays_at_the_site():
    def work(group):
        if group.rank == 2:
            raise UsageError("a patient's name")
        group.barrier()

    *others, _ = in_threads(roster_of(".", (False, True, False)), work)
    assert [(result.kind, result.message) for result in others] == [("PeerError", "Site C failed with UsageError")] * 2


def test_after_a_restart_all_start_the_work_again_and_read_no_older_message():
    *others, c = roster_of(".", (False, True, False))

    def killed_and_back():
        with suppress(KeyboardInterrupt), Connection(c, "a test") as connection:
            connection.join(SingleProcess()).broadcast("stale", 2)
            raise KeyboardInterrupt
        return together(c, "a test", work)

    def work(group):
        heard = group.broadcast("fresh", 2)
        group.barrier()
        return heard

    with ThreadPoolExecutor(1) as thread:
        back = thread.submit(killed_and_back)
        assert [*in_threads(others, work), back.result()] == ["fresh"] * 3


def test_a_message_of_the_wrong_size_names_its_sender():
    def work(group):
        with pytest.raises(PeerError, match=f"came from site {'BA'[group.rank]}"):
            group.post(1, {1 - group.rank: torch.zeros(3)}, {1 - group.rank: torch.zeros(4)})[0]()

    assert in_threads(roster_of(".", (True, True)), work) == [None, None]
