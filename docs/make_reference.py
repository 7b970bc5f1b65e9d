"""Write docs/reference.md from the docstrings of the public names and the commands' help. `make reference` runs it."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning_wgt
from lightning_wgt import callbacks, models
from lightning_wgt.cli import arguments, site
from lightning_wgt.data.images import ImageSet

FILE = Path(__file__).with_name("reference.md")
PUBLIC = {name: getattr(package, name) for package in (lightning_wgt, callbacks, models) for name in package.__all__}
SECTIONS = {
    "Private training": "DPSGD publish compare Cohort",
    "Data": "read_images ImageDataModule",
    "Synthetic images": "synthesize PEDataModule Release Pool Warp Glyphs Diffusion Gaussian Generator",
    "Several processes and sites": "WGTStrategy LateDecay PowerDecay Simulator Sites",
    "Measuring": "Leakage FID",
    "Models": "Classifier Segmenter Regressor LinearHead",
    "Errors and notices": "UsageError BudgetExceededError DivergenceError PeerError Notice",
}
MEMBERS = {
    "DPSGD": "spent statement",
    "Cohort": "create spent remaining",
    "read_images": "multilabel take targets some batches subset",
    "ImageDataModule": "classes num_classes multilabel image_shape private_images_for_audit",
    "PEDataModule": "release",
    "Release": "statement save load export combine",
    "Generator": "random vary prepare render",
    "Simulator": "step average consensus_distance bytes_sent",
}
"""The public methods and properties. Those under `read_images` belong to its result."""
SHARED_FLAGS = {"reading images": "Flags for reading images", "Private Evolution": "Flags for synthetic images"}

INTRODUCTION = """\
<!-- Do not edit: `make reference` writes this page from the docstrings and the commands' help. -->

# Reference

This page lists the whole public interface, which later releases keep working. Every other module, name and attribute is
internal. `help(lw.synthesize)` and `lightning-wgt compare --help` give the same text, and [getting
started](getting-started.md) explains the terms."""
COMMANDS = """\
Each command is run as `lightning-wgt COMMAND`. A mistake, which in Python is a `UsageError`, ends with one message and
exit status 2. A `PeerError` ends with status 1."""

_ENTRIES = re.compile(r"^(Args|Attributes|Returns):\n((?:    .*\n?)+)", re.MULTILINE)
_OTHERS = re.compile(r"\n\nThe other arguments are those of (.*)\.")


def reference() -> str:
    in_sections = [name for names in SECTIONS.values() for name in names.split()]
    assert sorted(in_sections) == sorted(PUBLIC), "Give each public name one place in SECTIONS."
    contents = {title: names.split() for title, names in SECTIONS.items()} | {"Commands": list(commands())}
    rows = [f"| {link(title)} | {', '.join(map(link_to_code, names))} |" for title, names in contents.items()]
    parts = [INTRODUCTION, "\n".join(["| Section | Names |", "|---|---|", *rows])]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in of_a_name(name))]
    return "\n\n".join([*parts, "## Commands", COMMANDS, *of_the_commands()]) + "\n"


def link(heading: str, text: str | None = None) -> str:
    return f"[{text or heading}](#{heading.lower().replace(' ', '-')})"


def link_to_code(name: str) -> str:
    return link(name, f"`{name.removeprefix('lightning-wgt ')}`")


def wrapped(text: str, first: str = "", rest: str = "") -> str:
    """No line ends within backticks."""
    text = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), " ".join(text.split()))
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 120, initial_indent=first, subsequent_indent=rest, **options).replace("\0", " ")


def bullets(items: list[str]) -> str:
    return "\n".join(wrapped(item, "- ", "  ") for item in items)


def of_a_name(name: str) -> Iterator[str]:
    thing = PUBLIC[name]
    package = next(own.__name__ for own in (lightning_wgt, callbacks, models) if name in own.__all__)
    yield f"### {name}"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"A subclass of `{thing.__mro__[1].__name__}`, from `{package}`."
    elif name == "Release":  # Users do not construct one.
        yield f"From `{package}`. It comes from `synthesize`, `Release.load` or `Release.combine`."
    else:
        yield code(f"{package}.{name}", thing)
    yield from of_a_docstring(thing)
    owner, prefix = (ImageSet, "images") if name == "read_images" else (thing, name)
    if owner is ImageSet:
        yield "The result has these members:"
    members = [f"`{key}`: {text}" for key, text in entries(ImageSet, "Attributes").items() if owner is ImageSet]
    long = []
    for member in MEMBERS.get(name, "").split():
        value = getattr(owner, member)
        call = member if isinstance(value, property) else f"{member}({', '.join(parameters(value))})"
        if "\n" in docstring(value):
            long += [f"#### {prefix}.{member}", code(f"{prefix}.{member}", value), *of_a_docstring(value)]
        else:
            members.append(f"`{f'{name}.' * inspect.ismethod(value)}{call}`: {docstring(value)}")
    if members:
        yield from [*["Methods and properties:"] * (owner is not ImageSet), bullets(members)]
    yield from long


def parameters(thing: Any) -> list[str]:
    plain = [own.replace(annotation=own.empty) for own in inspect.signature(thing).parameters.values()]
    plain = [own for own in plain if own.name != "self"]
    star = next((number for number, own in enumerate(plain) if own.kind is own.KEYWORD_ONLY), None)
    words = list(map(str, plain))
    return words if star is None else [*words[:star], "*", *words[star:]]


def code(name: str, thing: Any) -> str:
    call = wrapped(f"{name}({', '.join(parameters(thing))})", rest="    ")
    return f"```text\n{call}\n```"


def docstring(thing: Any) -> str:
    assert thing.__doc__, f"{thing} needs a docstring."
    return inspect.cleandoc(thing.__doc__)


def entries(thing: Any, section: str) -> dict[str, str]:
    block = dict(_ENTRIES.findall(docstring(thing))).get(section, "")
    return dict(re.findall(r"^    ([*\w]+): (.*(?:\n     .*)*)", block, re.MULTILINE))


def of_a_docstring(thing: Any) -> Iterator[str]:
    """Its paragraphs and lists are Markdown already."""
    for paragraph in _OTHERS.sub("", docstring(thing)).split("\n\n"):
        section = _ENTRIES.match(paragraph)
        if not section:
            yield paragraph
        elif section[1] == "Returns":
            yield wrapped(f"Returns: {section[2]}")
        elif section[1] == "Attributes":
            yield "Attributes:"
            yield bullets([f"`{key}`: {text}" for key, text in entries(thing, "Attributes").items()])
        else:
            yield "Arguments:"
            yield bullets([f"`{key}`: {text}" for key, text in entries(thing, "Args").items()] + borrowed(thing))
    if not entries(thing, "Args") and _OTHERS.search(docstring(thing)):
        yield from ("Arguments:", bullets(borrowed(thing)))


def lenders(thing: Any) -> list[str]:
    """The names in a docstring's sentence "The other arguments are those of …"."""
    return re.findall(r"`(\w+)`", "".join(_OTHERS.findall(docstring(thing))))


def borrowed(thing: Any) -> list[str]:
    """An item for each other name that explains some of the arguments. One that nothing explains is an error."""
    sources = {link_to_code(name): set(entries(PUBLIC[name], "Args")) for name in lenders(thing)}
    for base in getattr(thing, "__bases__", ()):
        if base.__module__.startswith("lightning."):
            sources[f"Lightning's `{base.__name__}`"] = set(inspect.signature(base).parameters)
    explained = {key.lstrip("*") for key in entries(thing, "Args")}
    left, items = [name for name in inspect.signature(thing).parameters if name not in {"self", *explained}], []
    for source, names in sources.items():
        if taken := [f"`{name}`" for name in left if name in names]:
            items.append(f"{', '.join(taken)}: As for {source}.")
        left = [name for name in left if name not in names]
    assert not left, f"The docstring of {thing.__name__} does not explain {left}."
    return items


def commands() -> dict[str, argparse.ArgumentParser]:
    found: dict[str, argparse.ArgumentParser] = {}
    for name, parser in arguments.all_parsers()[1].items():
        inner = [action.choices for action in site.parser()._actions if name == "site" and action.choices]
        found |= {own.prog: own for own in (dict(inner[0]).values() if inner else [parser])}
    return found


def of_the_commands() -> Iterator[str]:
    """A group of flags that several commands share stands once, after all commands."""
    shared: dict[str, list[str]] = {}
    for name, parser in commands().items():
        assert parser.description
        yield from (f"### {name}", f"{parser.description[0].upper()}{parser.description[1:]}.")
        items: list[str] = []
        for group in parser._action_groups:
            actions = [action for action in group._group_actions if action.dest != "help"]
            if group.title not in SHARED_FLAGS:
                items += map(of_a_flag, actions)
                continue
            heading = SHARED_FLAGS[group.title]
            if len(shared.setdefault(heading, list(map(of_a_flag, actions)))) == len(actions):
                items.append(f"All {link(heading, heading.lower())}.")
            else:
                names = ", ".join(f"`{action.option_strings[0]}`" for action in actions)
                items.append(f"These {link(heading, heading.lower())}: {names}.")
        yield from [bullets(items)] * bool(items)
        yield from map(wrapped, filter(None, (parser.epilog or "").split("\n\n")))
    for heading, items in shared.items():
        yield from (f"### {heading}", bullets(items))


def of_a_flag(action: argparse.Action) -> str:
    assert action.help, f"{action.dest} needs a help text."
    has_a_form = action.metavar or action.choices  # Otherwise argparse would only repeat the flag's name.
    value = argparse.HelpFormatter("")._format_args(action, "") if has_a_form else ""
    text = re.sub(r"--[\w.-]*\w", r"`\g<0>`", action.help % vars(action))
    usage = " ".join([*action.option_strings, value]).strip()
    return f"`{usage}`{' (required)' * action.required}: {text}"


if __name__ == "__main__":
    FILE.write_text(reference(), encoding="utf-8")
