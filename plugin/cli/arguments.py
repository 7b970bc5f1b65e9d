"""The flags of every command but `fit` and `site`. A config file holds the same names, and flags override it.

Nothing that is imported here may import torch or Lightning, which would delay `--help` by seconds.
"""

import argparse
import json
import os
import re
from collections.abc import Collection
from dataclasses import MISSING, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from lightning_wgt.cli.class_paths import SECTIONS, split
from lightning_wgt.cli.config_files import read_config, typed_value
from lightning_wgt.cli.help_texts import DETAILS, Paragraphs
from lightning_wgt.comparison.settings import EvolutionOptions, Settings
from lightning_wgt.data.options import OFF, ON, ReadOptions
from lightning_wgt.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})
        self.flags: dict[str, argparse.Action] = {}
        """By their names in a config."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def add(self, name: str, group: Any = None, **parsing: Any) -> None:
        if parsing.get("default") and "nargs" not in parsing:
            parsing["help"] += " (default: %(default)s)"
        if parsing.get("type") in _CONVERTERS:
            parsing["type"] = _CONVERTERS[parsing["type"]]
        elif parsing.get("nargs") == "+" and "type" not in parsing:
            parsing["action"] = _Names
        self.flags[name] = (group or self).add_argument(f"--{name.replace('_', '-')}", **parsing)

    def add_fields(self, options: type, title: str | None = None, only: Collection[str] = ()) -> None:
        """Add the flags that the fields of a dataclass declare. A field that is a dataclass gets `--field.name`."""
        group = title and self.add_argument_group(title)
        for field in fields(options):
            if not hasattr(field.type, "__metadata__") or (only and field.name not in only):
                continue
            if is_dataclass(parsing := field.type.__metadata__[0]):
                for inner in fields(parsing):
                    self.add(f"{field.name}.{inner.name}", group, **inner.type.__metadata__[0])  # type: ignore[union-attr]
                continue
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if_absent = {"required": True} if default is MISSING else {"default": default}
            self.add(field.name, group, **field.type.__metadata__[0], **if_absent)


def path(text: str) -> Path:
    return Path(text).expanduser()


def count(text: str) -> int:
    """People group a large number's digits."""
    return int(re.sub(r"(?<=\d)[,.'\s](?=\d{3}\b)", "", text))


def points(text: str) -> float:
    return float(text.replace(",", ".").removesuffix("%"))


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


_CONVERTERS: dict[Any, Any] = {Path: path, dict: json_object}


def parse(words: list[str]) -> argparse.Namespace:
    top, parsers = all_parsers()
    if not words or words[0] not in parsers:
        top.parse_args(words)  # This prints the help or the version, or refuses the words.
    finder = Parser(prog=f"lightning-wgt {words[0]}", add_help=False)
    finder.add_argument("--config")
    file = finder.parse_known_args(words[1:])[0].config if "config" in parsers[words[0]].flags else None
    return _parsed(words, parsers[words[0]], file, {})


def of_keywords(command: str, keywords: dict[str, Any]) -> argparse.Namespace:
    """The flags as a function is given them."""
    lists = {name: list(value) for name, value in keywords.items() if isinstance(value, tuple | range)}
    paths = {name: os.fspath(value) for name, value in keywords.items() if isinstance(value, os.PathLike)}
    keywords = keywords | lists | paths
    return _parsed([command], all_parsers()[1][command], keywords.pop("config", None), keywords)


def _parsed(words: list[str], parser: Parser, file: str | None, keywords: dict[str, Any]) -> argparse.Namespace:
    command, *words = words
    config, arguments = ({}, {}) if file is None else _config(file, command, parser)
    for name, value in (_values(config, parser, "In the config: this") | _values(keywords, parser, "This")).items():
        parser.flags[name].default, parser.flags[name].required = value, False
    # As in LightningCLI, an argument of the user's own class can be given as --model.NAME.
    for word in words if command == "compare" else ():
        section, _, name = word.removeprefix("--").partition("=")[0].partition(".")
        if word.startswith("--") and section in SECTIONS and name and f"{section}.{name}" not in parser.flags:
            parser.flags[f"{section}.{name}"] = parser.add_argument(f"--{section}.{name}", type=typed_value)
    flags = vars(parser.parse_args(words))
    for section, _, name in [key.partition(".") for key in flags if key.partition(".")[0] in SECTIONS and "." in key]:
        arguments.setdefault(section, {})[name.removeprefix("init_args.")] = flags.pop(f"{section}.{name}")
    columns = {name.partition(".")[2]: flags.pop(name) for name in list(flags) if name.startswith("columns.")}
    extras = {"columns": columns, "arguments": arguments}
    return argparse.Namespace(command=command, **flags, **{name: own for name, own in extras.items() if own})


def _config(file: str, command: str, parser: Parser) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A config's settings as text, and the arguments of the user's classes in the types that YAML gives them."""

    def read(*, as_text: bool) -> dict[str, Any]:
        return {str(key).strip().lower().replace("-", "_"): v for key, v in read_config(file, as_text=as_text).items()}

    config, arguments = read(as_text=True), {}
    if command == "inspect" and "epsilon" in config:  # It is another command's, whose `out` must stay untouched.
        names = {name.partition(".")[0] for name in parser.flags} - {"out"}
        config = {name: value for name, value in config.items() if name in names}
    for key in [key for key in (*SECTIONS, "data") if command == "compare" and isinstance(config.get(key), dict)]:
        section = "datamodule" if key == "data" else key  # LightningCLI calls it data.
        path, arguments[section] = split(read(as_text=False)[key])
        del config[key]
        config |= {section: path} if path else {}
    return config, arguments


def _values(config: dict[str, Any], parser: Parser, start: str) -> dict[str, Any]:
    """The settings, as the flags of the same names would give them."""
    if isinstance(config.get("columns"), dict):
        config |= {f"columns.{str(role).strip().lower()}": headers for role, headers in config.pop("columns").items()}
    values = {}
    for name, value in config.items():
        if value is None or (name in ("resume", "unlabelled") and not _switch(name, value)):
            continue
        if name not in parser.flags:
            parser.error(f"{start} command has no setting called {name!r}")
        try:
            values[name] = _value(name, value, parser.flags[name])
        except UsageError:
            raise
        except (ValueError, TypeError):
            parser.error(f"{start} command's {name} cannot be {value!r}")
    return values


def _value(name: str, value: Any, flag: Any) -> Any:
    """Accept what people type for a switch or a list, such as `Yes` or `64x48`."""
    if flag.nargs == 0 or (flag.nargs == "?" and str(value).lower() in ON + OFF):
        return _switch(name, value)
    if flag.type is json_object and isinstance(value, dict):
        return value
    if flag.metavar == "SHARE" and isinstance(value, dict):
        value = [f"{name}={share}" for name, share in value.items()]
    if name == "epsilon" and isinstance(value, str) and re.search(r"\d,\d", value):
        raise UsageError(f"epsilon: {value} could be one number or two. Write a decimal point, or a space.")
    words, takes_several = list(map(str, value if isinstance(value, list) else [value])), flag.nargs in ("+", 2)
    if not isinstance(value, list) and flag.type and (takes_several or name == "epsilon"):
        words = re.split(r"[\s,x×]+", words[0].strip("() "))
    if not words or (len(words) > 1 and not takes_several):
        raise UsageError(f"{name} takes {'at least ' * takes_several}one value, not {value!r}.")
    if flag.choices and words[0] not in flag.choices:
        raise UsageError(f"{name} must be one of {', '.join(flag.choices)}, not {value!r}.")
    if not flag.type:
        return (words if flag.metavar == "SHARE" else _names(words)) if takes_several else words[0]
    return list(map(flag.type, words)) if takes_several else flag.type(words[0])


def _switch(name: str, value: Any) -> bool:
    if str(value).lower() not in ON + OFF:
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return str(value).lower() in ON


def _names(words: list[str]) -> list[str]:
    """Take `a,b` and `a b` alike. Among several words, a comma within one is a part of that name."""
    by_commas = len(words) == 1 or any(word.endswith(",") for word in words)
    return [name for item in (",".join(words).split(",") if by_commas else words) if (name := item.strip())]


class _Names(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        has_numbers = self.metavar == "SHARE"  # Its comma is a decimal one.
        earlier = (getattr(namespace, self.dest) or []) if self.dest == "by" else []
        setattr(namespace, self.dest, values if has_numbers else [*earlier, *_names(values)])


def all_parsers() -> tuple[Parser, dict[str, Parser]]:
    """That of `lightning-wgt` itself, which lists the commands, and that of each command."""
    top = Parser(prog="lightning-wgt", description="Train image classifiers on private data, and measure what leaks.")
    top.add_argument("--version", action="version", version=version("lightning-wgt"))
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    descriptions = {
        "compare": "train one model in each arm, attack it, and write a report",
        "synthesize": "write a differentially private release",
        "export": "write a release as folders of PNG files, for training without this package",
        "predict": "give images their classes, numbers or masks with a published model",
        "evaluate": "score a published model, or a file of predictions, on labelled images",
        "plan": "forecast what privacy will cost, from numbers that you type; reads no private data",
        "budget": "show what a cohort has spent, or open its account",
        "cache": "list the private copies of decoded images, or delete them",
        "inspect": "show what a source holds; spends no budget",
        "audit": "test the mechanisms' ε with canaries; needs no data",
        "site": "make a site's identity or a roster, or check the links between sites",
        "fit": "train from a LightningCLI config",
    }
    parsers = {
        name: commands.add_parser(
            name, help=text, description=text, epilog=DETAILS.get(name), formatter_class=Paragraphs
        )
        for name, text in descriptions.items()
    }
    compare, synthesize, export, predict, evaluate, plan, budget, cache, inspect, audit, *_ = parsers.values()
    compare.add_fields(Settings)
    compare.add(
        "datamodule", metavar="CLASS", help="your own LightningDataModule in place of --data, such as mine.Data"
    )

    for parser in (synthesize, inspect):
        parser.add("data", required=True, help="the private images")
        parser.add("unlabelled", action="store_true", help="read the images as one class")
    synthesize.add("epsilon", type=float, required=True, help="the budget")
    synthesize.add_fields(Settings, only=("out", "delta", "cohort", "study", "dry_run"))
    synthesize.add(
        "pretrained", nargs="?", const=True, default=False, metavar="NAMES",
        help="make the release with DINOv2-S and ResNet-18, or with these timm models, each NAME or NAME=FILE",
    )  # fmt: skip
    synthesize.add("device", default="auto", help="where models run and votes are counted; auto prefers a GPU")
    inspect.add("epsilon", type=float, nargs="+", default=[1.0, 8.0], help="for the forecast (default: 1 and 8)")
    inspect.add_fields(Settings, only=("delta",))
    inspect.add("out", type=Path, default=Path(), help="the folder for the contact sheet and the list of problems")

    export.add("release", type=Path, required=True, help="the folder of a release")
    export.add("out", type=Path, required=True, help="the folder to write")
    export.add("val_fraction", type=float, default=0.1, help="about this share of the images goes to val/")

    predict.add(
        "model", type=Path, required=True, help="a folder that publish wrote, or one under models/ of a comparison"
    )
    predict.add("data", required=True, help="the images, which need no labels")
    predict.add("out", type=Path, required=True, help="the CSV file to write, or a new folder for masks")
    predict.add("per", choices=("image", "patient", "series"), default="image", help="what a row stands for")
    predict.add("combine", choices=("mean", "max"), default="mean", help="how a row's images are joined")
    predict.add("positive", metavar="CLASS", help="with --combine max, take the image that is likeliest to have it")
    predict.add_fields(ReadOptions, "reading images", only=("intensity_range", "columns", "image_root", "patients"))

    scored = evaluate.add_mutually_exclusive_group(required=True)
    evaluate.add("model", scored, type=Path, help="a folder that publish wrote, or one under models/ of a comparison")
    evaluate.add("predictions", scored, type=Path, help="a CSV file or a folder of masks, as predict writes them")
    evaluate.add("data", required=True, help="the labelled images")
    evaluate.add("out", type=Path, required=True, help="the folder for report.html and results.json")
    evaluate.add("by", nargs="+", default=[], metavar="COLUMN", help="also score each subgroup of these columns")
    evaluate.add("split", choices=("train", "val", "test", "all"), help="what to score (default: test, or else all)")
    evaluate.add("positive", metavar="CLASS", help="of two classes, the one that is looked for (default: the second)")
    evaluate.add(
        "prevalence", nargs="+", metavar="SHARE",
        help="for the predictive values, such as 5%% or pneumonia=0.05 (default: as in the data)",
    )  # fmt: skip
    only = ("classes", "intensity_range", "columns", "image_root", "multilabel", "task", "uncertain", "patients")
    evaluate.add_fields(ReadOptions, "reading images", only=only)
    for parser in (predict, evaluate):
        parser.add("device", default="auto", help="where the model runs, such as cpu or cuda:1; auto prefers a GPU")

    plan.add("patients", type=count, required=True, help="how many patients would train, or images if none are named")
    plan.add("classes", type=count, required=True, help="how many classes there are")
    plan.add("epsilon", type=float, required=True, help="the budget")
    plan.add_fields(Settings, only=("delta",))
    plan.add("rarest", metavar="SHARE", help="the share of the rarest class, such as 15%% (default: all alike)")
    plan.add("sites", type=count, default=1, help="among how many hospitals the patients are spread")
    plan.add("max_loss", type=points, default=5, metavar="POINTS", help="the balanced accuracy you could give up")
    plan.add("images", type=count, help="the number of images, for the time (default: one for each patient)")
    plan.add("size", type=count, metavar="SIDE", help="an image's side, for the time (default: 224) and for --like")
    plan.add("like", metavar="SOURCE", help="rehearse on these public images, which should be like yours")
    plan.add("json", action="store_true", help="print the forecast as JSON")

    cache.add("pixel_cache", metavar="FOLDER", help="the cache's folder, if it is not the default one")
    cache.add("clear", action="store_true", help="delete every copy that no run is using")

    budget.add("cohort", type=Path, required=True, help="the account's folder")
    budget.add("epsilon", type=float, help="open a new account with this cap")
    budget.add("delta", type=float, help="the δ of a new account (default: 1e-05)")

    audit.add("epsilon", type=float, default=1.0, help="the claim to test")
    audit.add_fields(Settings, only=("delta",))
    audit.add("confidence", type=float, default=0.99, help="the confidence of each lower bound")

    for parser in (compare, synthesize, inspect):
        parser.add("config", help="a YAML file with any of these flags, or the name of a ready one")
        parser.add_fields(ReadOptions, "reading images")
    for parser in (compare, synthesize):
        parser.add_fields(EvolutionOptions, "Private Evolution")
    return top, parsers
