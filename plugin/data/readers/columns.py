"""Which of a manifest's columns holds what, and what to tell a user whose columns are not recognised."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_wgt.data.options import Columns, ReadOptions
from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers.files import FileFinder
from lightning_wgt.data.readers.label_cells import ANSWERS, answer_key
from lightning_wgt.data.readers.table import Table, likely_table, read_text, table_in
from lightning_wgt.errors import UsageError, notify

# The usual headers, in lower case and letters only. The earlier ones win.
_SPELLINGS: dict[str, Sequence[str]] = {
    "path": ("path", "filepath", "imagepath", "filename", "imagefile", "file", "image", "imagename"),
    "label": ("label", "class", "classname", "labels", "category", "target"),
    "split": ("split", "subset", "set", "partition"),
    "patient": ("patient", "patientid", "patientno", "patientnumber", "subject", "subjectid", "mrn"),
    "site": ("site", "siteid", "hospital", "centre", "center"),
}
_OF_MASKS = ("mask", "maskpath", "maskfile", "masks", "segmentation", "seg", "label", "labelpath", "labels")
_PERSON = "(patient|subject|participant|person|individual|case|pat|pt|subj)s?"
_NUMBER = "(u?u?ids?|identifier|name|no|nr|num|number|code|barcode|key|ref|index|idx|hash|pseudonym)"
_MAY_NAME_PATIENTS = re.compile(
    rf"(anon[a-z]*|pseudo[a-z]*|{_NUMBER})?{_PERSON}{_NUMBER}?|.*(patient|subj|participant|mrn).*"
    rf"|pid|subid|pseudonym|(medicalrecord|mr|nhs|hospital)(no|number)"
)
_DESCRIBES_A_PATIENT = re.compile(
    r"(?<![a-z])age|(patient|subject|participant)s?age|sex|gender|weight|height|size|birth|race|ethnic|position|"
    r"orientation|outcome|status|history|group|diagnos|subjective|note|comment|(in|out)patient"
)
_HEADERS_SHOWN, _ROWS_LOOKED_AT, _MOST_GUESSED_CLASSES = 40, 2000, 50

Places = dict[str, list[int]]
"""For each role that has any, the positions of its columns. Only the label can have several."""


def read_manifest(path: Path, options: ReadOptions, files: FileFinder) -> tuple[Table, Places]:
    unread = {"label"} if not options.labelled else set[str]()
    unread |= {"patient"} if options.patients is False else set()
    unread |= {"site", "split"} if options.purpose == "prediction" else set()
    if options.patients is False and options.columns and options.columns.patient:
        raise UsageError("patients=False (--patients none) contradicts the patient in columns=. Keep one of them.")
    named = {
        role: [headers] if isinstance(headers, str) else list(headers)
        for role, headers in vars(options.columns or Columns()).items()
        if headers and role not in unread
    }
    mask, spellings = named.pop("mask", None), dict(_SPELLINGS)
    if options.target.has_masks:  # A record's label is then the name of its mask.
        named, spellings["label"] = named | ({"label": mask} if mask else {}), _OF_MASKS
    elif mask and options.labelled:
        raise UsageError("A column of masks needs task='segmentation' (--task segmentation).")
    text, required = read_text(path), {"path", *["label"] * options.labelled}

    def is_header(cells: list[str]) -> bool:
        found = _matches(cells, named, spellings)
        return found.keys() >= required and all(all(found[role]) for role in named)

    if (table := table_in(path, text, is_header)) is None:
        raise UsageError(_not_recognised(path, likely_table(path, text), named, options, files))
    places: Places = {}
    for role, candidates in _matches(table.header, named, spellings).items():
        if role in unread:
            continue
        for own in filter(lambda own: len(own) > 1, candidates):
            raise UsageError(f"{path} has {len(own)} columns called {table.header[own[0]]}. Rename all but one.")
        places[role] = [own[0] for own in candidates]
    for role in ("path", "patient"):
        if options.labelled and set(places.get(role, ())) & set(places["label"]):
            raise UsageError(f"One column of {path} is both the label and the {role}. Class names are published.")
    used = {place for own in places.values() for place in own}
    unused = [cell for place, cell in enumerate(table.header) if cell and place not in used]
    if unused and not named and not unread and options.purpose != "scoring":
        notify(f"These columns of {path} are not used: {', '.join(unused)}. Used are: {', '.join(_SPELLINGS)}.")
    return table, places


def unused_patient_column(header: list[str], places: Places) -> str:
    """A header such as `pat_id` or `Patient Name`, which only the user can tell from a number for each image."""
    used = {place for own in places.values() for place in own}
    unused = [cell for place, cell in enumerate(header) if place not in used and "patient" not in places]
    unused = [cell for cell in unused if not _DESCRIBES_A_PATIENT.search(cell.casefold())]
    return next((cell for cell in unused if _MAY_NAME_PATIENTS.fullmatch(re.sub(r"\d", "", _plain(cell)))), "")


def _matches(
    header: list[str], named: dict[str, list[str]], usual: Mapping[str, Sequence[str]] = _SPELLINGS
) -> dict[str, list[list[int]]]:
    """For each role, and each header that it needs, the positions that fit."""
    found = {role: [positions(header, name) for name in names] for role, names in named.items()}
    taken = {place for own in found.values() for places in own for place in places}
    letters = ["" if n in taken else "".join(filter(str.isalpha, cell)).lower() for n, cell in enumerate(header)]
    for role, spellings in usual.items():
        if role not in named and (name := next(filter(letters.__contains__, spellings), None)):
            found[role] = [[place for place, own in enumerate(letters) if own == name]]
    return found


def positions(header: list[str], name: str) -> list[int]:
    """Letter case, spaces and punctuation matter only where they tell two headers apart."""
    exact = [place for place, cell in enumerate(header) if cell == name.strip()]
    return exact or [place for place, cell in enumerate(header) if _plain(cell) == _plain(name) != ""]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _not_recognised(
    path: Path, table: Table | None, named: dict[str, list[str]], options: ReadOptions, files: FileFinder
) -> str:
    needed = "path and label" if options.labelled else "path"
    if table is None or not table.rows:
        return f"{path} has no header line with the columns {needed}, or no rows. Add them."
    headers = [cell for cell in table.header if cell]
    listing = f"Its headers are: {some_of(list(map(repr, headers)), _HEADERS_SHOWN)}."
    for name in (name for names in named.values() for name in names if not positions(table.header, name)):
        close = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(name, headers, 1))
        return f"{path} has no column called {name!r}. {listing}{close}"
    if options.target.has_masks:
        cure = "Name them with columns= (--columns.path, --columns.mask)."
        return f"{path} has no header line with the columns path and mask. {listing} {cure}"
    if options.labelled and options.target.gives_classes and "mask" in map(_plain, headers):
        listing += " If the masks are what you want to predict, set task='segmentation' (--task segmentation)."
    guess = _guess(table, named, options, files)
    if options.purpose == "prediction":
        flag = shlex.join(["--columns.path", *guess["path"]])
        return f"{path} has no header line with the column path. {listing} Say which it is, perhaps with {flag}"
    flags = [word for role, names in guess.items() for word in (f"--columns.{role}", *names)]
    flags += _flags_for(table, guess["label"]) if options.labelled else ["--unlabelled"]
    flags += ["--task", options.task] if options.task else []
    flags += ["--image-root", options.image_root] if options.image_root else []
    in_python = {role: names if len(names) > 1 else names[0] for role, names in guess.items()}
    return (
        f"{path} has no header line with the columns {needed}. {listing} Say which is which. This is a guess from the "
        f"cells, so check it:\n  {shlex.join(['lightning-wgt', 'inspect', '--data', str(path), *flags])}\n"
        f"In Python: columns={in_python}"
    )


def _guess(table: Table, named: dict[str, list[str]], options: ReadOptions, files: FileFinder) -> dict[str, list[str]]:
    """It is only shown. Nothing is ever read by it."""
    found = _matches(table.header, named)
    guess = {role: [table.header[places[0]] for places in own] for role, own in found.items()}
    others = {name: _cells(table, name) for name in table.header if name and all(name not in n for n in guess.values())}
    if "path" not in guess:
        with_files = (name for name, cells in others.items() if any(files.find(cell) for cell in cells[:5] if cell))
        guess["path"] = [next(with_files, None) or max(others, key=lambda n: len(set(others[n])), default="HEADER")]
        others.pop(guess["path"][0], None)
    if "label" not in guess and options.labelled:
        others = {name: cells for name, cells in others.items() if not re.search(r"(\b|_)id$|#", name.lower())}
        with_sets = [name for name, cells in others.items() if any("|" in cell for cell in cells)]
        answers = [name for name, cells in others.items() if {*map(answer_key, cells)} <= ANSWERS.keys() and any(cells)]
        with_few = [name for name, cells in others.items() if 1 < len(set(cells)) <= _MOST_GUESSED_CLASSES]
        guess["label"] = with_sets[:1] or (answers if len(answers) > 1 else [*with_few, *others, "HEADER"][:1])
    return {role: guess[role] for role in vars(Columns()) if role in guess and (options.labelled or role != "label")}


def _flags_for(table: Table, labels: Sequence[str]) -> list[str]:
    columns = [_cells(table, name) for name in labels if name in table.header]
    if len(columns) < 2:
        return ["--multilabel"] * any("|" in cell for cells in columns for cell in cells)
    rows = [[ANSWERS.get(answer_key(cell)) for cell in row] for row in zip(*columns, strict=True)]
    uncertain = ["--uncertain", "negative"] * any("uncertain" in row for row in rows)
    return ["--multilabel"] * any(row.count("positive") != 1 for row in rows) + uncertain


def _cells(table: Table, name: str) -> list[str]:
    place = table.header.index(name)
    return [cells[place] for _, cells in table.rows[:_ROWS_LOOKED_AT]]
