"""The entry point. A user's mistake ends with one message and exit status 2."""

import errno
import sys
from collections.abc import Sequence

from lightning_wgt import console
from lightning_wgt.cli import arguments, commands
from lightning_wgt.errors import PeerError, UsageError

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    console.tidy()
    try:
        return _run(words) or 0
    except (UsageError, PeerError) as error:
        console.say(f"lightning-wgt: error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM:
            raise
        console.say(
            f"lightning-wgt: error: {error.strerror}. Make room and run the command again. "
            "What was spent is kept, and is not spent again."
        )
        return 2
    except KeyboardInterrupt:
        console.say("lightning-wgt: interrupted.")
        return 130


def _run(words: list[str]) -> int | None:
    if words[:1] == ["fit"]:
        from lightning_wgt.cli import fit

        fit.run(words)
        return 0
    if words[:1] == ["site"]:
        from lightning_wgt.cli import site

        return site.run(words[1:])
    flags = arguments.parse(words)
    return getattr(commands, flags.command)(flags)
