"""The flags of every command but `fit`. A config file holds the same names, and flags override it."""

import argparse
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from lightning_wgt.cli.config_files import read_config
from lightning_wgt.comparison.arms import ARMS, DEFAULT_ARMS
from lightning_wgt.data.reading import EMBEDDED_DIGITS
from lightning_wgt.errors import UsageError

_SWITCHES = ("--resume", "--unlabelled")
_FOR_READING = ("--data", "--unlabelled", "--size", "--channels", "--classes", "--intensity-range")
_LISTS_OF_NUMBERS = ("--epsilon", "--size", "--intensity-range")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse(words: list[str]) -> argparse.Namespace:
    finder = _Parser(prog="lightning-wgt", add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    if (config := finder.parse_known_args(words)[0].config) is not None:
        flags = {_flag(name): value for name, value in read_config(config, as_text=True).items()}
        if words[0] == "inspect" and "--epsilon" in flags:  # Another command's. Its --out is no place for the sheet.
            flags = {flag: value for flag, value in flags.items() if flag in _FOR_READING}
        words = [*words[:1], *_as_words(flags), *words[1:]]
    return _parser().parse_args(words)


def _flag(name: Any) -> str:
    return "--" + str(name).strip().lower().replace("_", "-")


def _as_words(config: dict[str, Any]) -> list[str]:
    flags = []
    for flag, value in config.items():
        if value is None or (flag in _SWITCHES and str(value).lower() in ("false", "no", "off")):
            continue
        if flag in _SWITCHES and str(value).lower() in ("true", "yes", "on"):
            flags.append(flag)
        elif isinstance(value, list):
            flags += [flag, *map(str, value)]
        elif flag in _LISTS_OF_NUMBERS:
            if re.search(r"\d,\d", str(value)) and flag == "--epsilon":
                raise UsageError(f"epsilon: {value} could be one number or two. Write a decimal point, or a space.")
            flags += [flag, *re.split(r"[\s,x×]+", str(value).strip("() "))]
        else:
            flags.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def _path(text: str) -> Path:
    return Path(text).expanduser()


class _CommaSeparated(argparse.Action):
    """Takes `a,b` and `a b` alike. Among several words, a comma within one is a part of that name."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        by_commas = len(values) == 1 or any(value.endswith(",") for value in values)
        items = ",".join(values).split(",") if by_commas else values
        setattr(namespace, self.dest, [name for item in items if (name := item.strip())])


def _mapping(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from error


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lightning-wgt", description="Train image classifiers on private data, and measure what leaks."
    )
    parser.add_argument("--version", action="version", version=version("lightning-wgt"))
    commands = parser.add_subparsers(dest="command", required=True)

    compare = commands.add_parser(
        "compare", help="train one model in each arm, attack it, and write a report", allow_abbrev=False
    )
    compare.add_argument("--data", default=EMBEDDED_DIGITS, help="the private images (default: 5,000 embedded digits)")
    compare.add_argument(
        "--epsilon", type=float, nargs="+", required=True, help="the budget of each private arm; several for a curve"
    )
    compare.add_argument("--devices", type=int, default=2, help="processes, each standing for a site (default: 2)")
    compare.add_argument(
        "--accelerator", choices=("auto", "cpu", "cuda"), default="auto", help="auto: cuda if there are enough GPUs"
    )
    compare.add_argument(
        "--arms",
        action=_CommaSeparated,
        nargs="+",
        default=DEFAULT_ARMS,
        help=f"any of {','.join(ARMS)} (default: all but opacus)",
    )
    compare.add_argument("--repeats", type=int, default=1, help="runs of each arm; each spends a budget of its own")
    compare.add_argument("--resume", action="store_true", help="go on in --out, keeping its releases and finished arms")
    compare.add_argument("--model", default="cnn", help="cnn, lenet, or a torchvision or timm name")
    compare.add_argument(
        "--recipes", type=_mapping, default={}, help='training settings, such as \'{"dpsgd": {"epochs": 30}}\''
    )
    compare.add_argument("--fid-features", default="auto", help="auto, inception, a timm name, or none")
    compare.add_argument("--fid-weights", help="a local file with the weights of --fid-features")
    compare.add_argument("--fid-images", type=int, default=2000, help="the most images on each side of FID")
    compare.add_argument(
        "--attack-seconds", type=float, default=12.0, help="the time for each of an arm's three attacks"
    )
    _add_shared(compare)

    synthesize = commands.add_parser("synthesize", help="write a differentially private release", allow_abbrev=False)
    synthesize.add_argument("--data", required=True, help="the private images")
    synthesize.add_argument("--epsilon", type=float, required=True, help="the budget")
    synthesize.add_argument("--unlabelled", action="store_true", help="read the images as one class")
    synthesize.add_argument("--device", default="cpu", help="where generators and embedders run their models")
    _add_shared(synthesize)

    inspect = commands.add_parser("inspect", help="show what a source holds; spends no budget", allow_abbrev=False)
    inspect.add_argument("--data", required=True, help="the images")
    inspect.add_argument("--unlabelled", action="store_true", help="read the images as one class")
    inspect.add_argument(
        "--out", type=_path, default=Path(), help="the folder for the contact sheet (default: this one)"
    )
    _add_reading(inspect)

    audit = commands.add_parser("audit", help="test the mechanisms' ε with canaries; needs no data", allow_abbrev=False)
    audit.add_argument("--epsilon", type=float, default=1.0, help="the claim to test (default: 1)")
    audit.add_argument("--delta", type=float, default=1e-5, help="the δ at which ε is stated (default: 1e-5)")
    audit.add_argument("--confidence", type=float, default=0.99, help="of each lower bound (default: 0.99)")

    commands.add_parser("fit", help="train from a LightningCLI config")
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=_path, required=True, help="the folder to write")
    parser.add_argument("--delta", type=float, default=1e-5, help="the δ at which ε is stated (default: 1e-5)")
    _add_reading(parser)
    _add_evolution(parser)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="a YAML file with any of these flags, or the name of a ready one")
    reading = parser.add_argument_group("reading images")
    reading.add_argument(
        "--size", type=int, nargs="+", metavar="SIDE", help="resize to one side, or to height and width"
    )
    reading.add_argument("--channels", type=int, help="1 for grey, 3 for colour")
    reading.add_argument("--classes", action=_CommaSeparated, nargs="+", help="the class names, in label order")
    reading.add_argument(
        "--intensity-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the stored values that mean black and white",
    )


def _add_evolution(parser: argparse.ArgumentParser) -> None:
    evolution = parser.add_argument_group("Private Evolution")
    evolution.add_argument("--votes", default="guided", help="guided (default), or counts for the published algorithm")
    evolution.add_argument("--generator", default="warp", help="warp (default), glyphs, pool:SOURCE or diffusion:MODEL")
    evolution.add_argument("--embedder", help="dct (default), pixels, or a timm or Hugging Face model")
    evolution.add_argument("--rounds", type=int, help="default: chosen from noisy counts and the budget")
    evolution.add_argument("--images", type=int, help="the size of the release")
