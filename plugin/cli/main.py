"""The entry point. A user's mistake ends with one message and exit status 2."""

import sys
from collections.abc import Sequence

from lightning_wgt.cli import arguments, console
from lightning_wgt.errors import PeerError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    console.tidy()
    try:
        _run(words)
    except (UsageError, PeerError) as error:
        print(f"lightning-wgt: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("lightning-wgt: interrupted.", file=sys.stderr)
        return 130
    return 0


def _run(words: list[str]) -> None:
    from lightning_wgt.cli import compare, fit, synthesize

    if words[:1] == ["fit"]:
        fit.run(words)
        return
    options = arguments.parse(words)
    {"compare": compare.run, "synthesize": synthesize.run}[options.command](options)
