"""`lightning-wgt site`: a site's identity, the roster, and a check of the links."""

import argparse

from lightning_wgt.cli.arguments import Parser, path
from lightning_wgt.errors import require_positive
from lightning_wgt.peers.identity import KEY, Identity, create_identity
from lightning_wgt.peers.roster import CARD, Card, Roster, host_and_port


def run(words: list[str]) -> int:
    flags = parser().parse_args(words)
    return {"init": _init, "roster": _roster, "check": _check}[flags.command](flags) or 0


def parser() -> argparse.ArgumentParser:
    site = Parser(prog="lightning-wgt site", description="Set up sites that train together over encrypted links.")
    commands = site.add_subparsers(dest="command", required=True)
    init, roster, check = (
        commands.add_parser(name, help=text, description=text)
        for name, text in {
            "init": "make this site's secret key, and the card to hand out",
            "roster": "make the agreed list of sites from their cards",
            "check": "try each of this site's links, and say what is wrong",
        }.items()
    )
    init.add_argument("--name", required=True, help="how the other sites know this one")
    init.add_argument("--address", metavar="HOST:PORT", help="where they dial it; without one it only dials out")
    init.add_argument("--out", type=path, required=True, help="the folder to write")
    roster.add_argument("cards", type=path, nargs="+", metavar="CARD", help="each site's card.json, in any order")
    roster.add_argument(
        "--colluding", type=int, default=1, help="how many sites may collude under pooled noise (default: 1)"
    )
    roster.add_argument("--out", type=path, required=True, help="the file to write")
    check.add_argument("--roster", type=path, required=True, help="the roster's file")
    check.add_argument("--identity", type=path, required=True, help="this site's folder")
    check.add_argument(
        "--listen", metavar="HOST:PORT", help="where to listen, if a router forwards this site's address"
    )
    check.add_argument("--wait", type=float, default=15, metavar="SECONDS", help="how long to wait (default: 15)")
    return site


def _init(flags: argparse.Namespace) -> None:
    card = create_identity(flags.out, flags.name, flags.address and flags.address.strip())
    print(f"Hand {flags.out / CARD} to the other sites. {flags.out / KEY} is secret, and stays here.")
    print(_line(card))


def _roster(flags: argparse.Namespace) -> None:
    roster = Roster(list(map(Card.load, flags.cards)), flags.colluding)
    roster.save(flags.out)
    print(f"Wrote {flags.out}, with the digest {roster.digest[:16]}.", *map(_line, roster.cards), sep="\n")
    print("Confirm each fingerprint with its site by another channel than the one that brought its card.")
    if (size := len(roster.cards)) - roster.colluding == 1:
        print(f"With {size} sites of which {roster.colluding} may collude, pooled noise gains nothing.")


def _check(flags: argparse.Namespace) -> int:
    require_positive("--wait", flags.wait)
    if flags.listen is not None:
        host_and_port(flags.listen)
    identity = Identity.load(flags.identity, Roster.load(flags.roster))
    from lightning_wgt.peers.tls.check import check_links

    print(f"This is {identity.card.name}, in the roster {identity.roster.digest[:16]}.", flush=True)
    findings = check_links(identity, flags.listen, flags.wait)
    for site, works, detail in findings:
        print(f"  {site}: {'ok' if works else 'FAILED'}, {detail}.")
    if all(finding.works for finding in findings):
        print("All links work.")
        return 0
    print("A site answers only while it runs this check or its training script.")
    return 1


def _line(card: Card) -> str:
    return f"  {card.name}: {card.address or 'only dials out'}, fingerprint {card.fingerprint[:32]}"
