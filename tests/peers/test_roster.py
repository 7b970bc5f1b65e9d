"""`site init`, `site roster` and `site check`, and the files that they write."""

import json
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support import free_port, roster_of

from lightning_wgt import Notice, Sites, UsageError
from lightning_wgt.cli.main import main
from lightning_wgt.peers.identity import create_identity
from lightning_wgt.peers.roster import Card, Roster
from lightning_wgt.peers.sites import identity_of
from lightning_wgt.peers.tls.check import check_links


def site(line):
    return main(["site", *line.split()])


def test_cards_in_any_order_give_one_roster_and_the_key_stays_private(capsys):
    assert site("init --name Örebro --address ml.example.org:7443 --out a") == site("init --name Bern --out b") == 0
    assert site("roster a/card.json b --out one.json") == site("roster b/card.json a --out two.json") == 0
    assert Path("one.json").read_bytes() == Path("two.json").read_bytes()
    assert stat.S_IMODE(Path("a/key.pem").stat().st_mode) == 0o600
    sites = Sites("one.json", identity="a")
    assert (sites.name, sites.names) == ("Örebro", ["Bern", "Örebro"])
    secret = Path("a/key.pem").read_bytes().splitlines()[1]
    assert secret not in Path("one.json").read_bytes() + Path("a/card.json").read_bytes() + pickle.dumps(sites)
    assert "gains nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("init --name A --out A", "already holds"),
        ("init --name X --address example.org --out x", "HOST:PORT"),
        ("init --name X --address https://example.org:1 --out x", "HOST:PORT"),
        ("init --name X --address example.org:70000 --out x", "HOST:PORT"),
        ("init --name X --address 0.0.0.0:7443 --out x", "Nobody can dial"),
        ("init --name \x1b[0m --out x", "printable"),
        ("init --out x", "--name"),
        ("roster A --out new.json", "2 to 256"),
        ("roster A A --out new.json", "same name"),
        ("roster B C --out new.json", "No site has an address"),
        ("roster A B --colluding 2 --out new.json", "from 1 to 1"),
        ("roster A B --colluding 0 --out new.json", "from 1 to 1"),
        ("roster A B/key.pem --out new.json", "is not a site's card"),
        ("roster A roster.json --out new.json", "is not a site's card"),
        ("roster A nowhere --out new.json", "Check the path"),
        ("roster A B --out roster.json", "nothing was changed"),
        ("check --roster A/card.json --identity A", "is not a roster"),
        ("check --roster roster.json --identity nowhere", "site init"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(capsys, line, words):
    roster_of(".", (True, False, False))
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    assert site(line) == 2
    assert words in capsys.readouterr().err
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_roster_that_an_editor_saved_again_is_the_same(encoding):
    roster_of(".")
    text = json.dumps(json.loads(Path("roster.json").read_bytes()), indent=4, sort_keys=True)
    Path("saved.json").write_text(text, encoding, newline="\r\n")
    assert Roster.load(Path("saved.json")).digest == Roster.load(Path("roster.json")).digest


def test_an_identity_must_be_the_roster_s_own():
    roster_of(".")
    create_identity(Path("impostor"), "B", None)
    with pytest.raises(UsageError, match="no site 'B' with the key"):
        Sites("roster.json", "impostor")
    replace(Card.load(Path("C")), name="B").save(Path("C/card.json"))
    with pytest.raises(UsageError, match="no site 'B' with the key"):
        Sites("roster.json", "C")
    with pytest.raises(UsageError, match="same key"):
        Roster([Card.load(Path("A")), replace(Card.load(Path("A")), name="Z", address=None)])
    Path("A/key.pem").chmod(0o644)
    with pytest.warns(Notice, match="chmod 600"):
        Sites("roster.json", "A")


def checked(*sites, seconds=1.0):
    with ThreadPoolExecutor(len(sites)) as threads:
        found = threads.map(lambda own: check_links(identity_of(own), None, seconds), sites)
        return [{finding.site: finding for finding in findings} for findings in found]


@pytest.mark.slow
def test_sites_that_check_at_once_find_each_other():
    for findings in checked(*roster_of(".", (True, False, True, False)), seconds=30):
        assert [finding.works for finding in findings.values()] == [True] * 3


@pytest.mark.slow
def test_a_check_says_what_is_wrong(capsys):
    a, _, _ = roster_of(".", (True, True, False))
    assert site("check --roster roster.json --identity A --wait 0.1") == 1
    printed = capsys.readouterr().out
    assert "B: FAILED, nothing listens at 127.0.0.1" in printed
    assert "C: FAILED, it has no address, and has not dialled in" in printed

    replace(a._roster, colluding=2).save(Path("other.json"))
    at_a, at_b = checked(a, Sites("other.json", "B"))
    assert "the rosters differ" in at_a["B"].detail
    assert "the rosters differ" in at_b["A"].detail

    cards = a._roster.cards
    Roster([cards[0], create_identity(Path("new"), "B", cards[1].address)]).save(Path("newer.json"))
    at_a, at_b = checked(a, Sites("newer.json", "new"), seconds=2)
    assert not at_a["B"].works
    assert not at_b["A"].works


def test_an_address_that_is_not_this_machine_s_is_named():
    cards = [create_identity(Path("A"), "A", f"192.0.2.1:{free_port()}"), create_identity(Path("B"), "B", None)]
    Roster(cards).save(Path("roster.json"))
    assert "--listen" in checked(Sites("roster.json", "A"), seconds=0.1)[0]["A"].detail
