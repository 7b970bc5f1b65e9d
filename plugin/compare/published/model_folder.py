"""A model's description: `model.json` for programs, and `MODELCARD.md` for people.

Both hold only settings that the guarantee treats as public. No figure that was measured on private images is in them.
"""

import hashlib
import io
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import checksum_of, replacing, write_file
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.statements import NO_GUARANTEE
from lightning_wgt.tasks import Task, task_for

FORMAT = 2
DESCRIPTION, CARD = "model.json", "MODELCARD.md"

WEIGHTS, PROGRAM = "weights.safetensors", "model.pt2"


@dataclass(frozen=True)
class Description:
    classes: list[str]
    image_shape: list[int]
    """Channels, height and width."""
    intensity_range: list[float] | None
    architecture: str
    pretrained: bool
    tune: str
    epsilon: float | None
    delta: float | None
    unit: str
    statement: str | None
    multilabel: bool = False
    old_reading: bool = False
    """Whether its training files were scaled as earlier versions did. That holds for every model of format 1."""

    @property
    def task(self) -> Task:
        return task_for(self.multilabel)

    @classmethod
    def load(cls, folder: Path) -> "Description":
        """Refuses a folder whose description or files have changed since they were written."""
        try:
            fields = json.loads((folder / DESCRIPTION).read_bytes())
            if fields["format"] > FORMAT:
                raise UsageError(f"The model {folder} has format {fields['format']}. Upgrade lightning-wgt to use it.")
            if damaged := _damaged_file(folder, fields):
                raise UsageError(f"{folder / damaged} is damaged, or is of another model. Copy the folder again.")
            known: dict[str, Any] = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
            return cls(**known) if fields["format"] > 1 else cls(**known, old_reading=True)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{folder} is not a model's folder ({error}). Give one of those under models/ in a comparison's output."
            ) from error

    def write(self, folder: Path) -> None:
        """Describe the weights that `folder` holds."""
        about = {"format": FORMAT, **asdict(self), "version": version("lightning-wgt")}
        about["sha256"] = checksum_of(folder / WEIGHTS)
        about["program_sha256"] = checksum_of(folder / PROGRAM) if (folder / PROGRAM).exists() else None
        # A name that UTF-8 cannot hold changes here, so the checksum must come after.
        about = json.loads(json.dumps(about, ensure_ascii=False).encode(errors="replace"))
        fields = json.dumps(about | {"checksum": _checksum(about)}, indent=2, ensure_ascii=False)
        write_file(folder / DESCRIPTION, fields.encode())
        write_file(folder / CARD, self._card(fields, has_program=(folder / PROGRAM).exists()).encode(errors="replace"))

    def _scaling(self) -> str:
        if self.intensity_range:
            black, white = self.intensity_range
            return f"Values are scaled so that {black:g} becomes 0 and {white:g} becomes 1, after DICOM's rescale."
        return (
            "Values are scaled so that the lowest that a file's type or stated depth allows becomes 0, and the highest "
            "1. Floats stay as they are. CT in DICOM runs from −1024 to 3071 Hounsfield units"
        ) + (
            ", if it has rescale tags."
            if self.old_reading
            else ". Grey DICOM that would span under a tenth of its range, or is signed and not CT, is scaled by its "
            "own window, or else from its lowest to its highest value."
        )

    def _card(self, fields: str, *, has_program: bool) -> str:
        channels, height, width = self.image_shape
        inverted = "MONOCHROME1" if self.old_reading else "MONOCHROME1 or the PresentationLUTShape INVERSE"
        colours = "made grey (0.299 R + 0.587 G + 0.114 B)" if channels == 1 else "made colour"
        return "\n\n".join([
            "# Image classifier",
            f"It gives each image {'one' if self.task.one_class_each else 'any number'} of {len(self.classes)} "
            "classes, which are named under Details. It has not been validated for diagnosis.",
            "## Guarantee",
            self.statement or NO_GUARANTEE,
            "Anything else that is published from the same images, such as another run's model, adds to ε. This card "
            "gives no accuracy, because a figure that is measured on private images lies outside ε. Test the model on "
            "images of your own before you rely on it.",
            "## Use",
            "    lightning-wgt predict --model FOLDER --data scans/ --out predictions.csv",
            f"{self._scaling()} Values past either end are clipped, and DICOM with {inverted} is inverted. Images are "
            f"then {colours}, resized to {height}×{width} pixels with torch's antialiased bilinear filter, and rounded "
            "to 8 bits, or to 16 if their file has more than 8.",
            *[f'With torch alone, `torch.export.load("{PROGRAM}").module()` maps a batch of such images, channels '
              f"first, to one logit for each class. A {self.task.activation} makes "
              "probabilities of them."] * has_program,
            "## Details",
            # As indented JSON, class names cannot turn into markup.
            "\n".join(f"    {line}" for line in fields.splitlines()) + "\n",
        ])  # fmt: skip


def _checksum(fields: dict[str, Any]) -> str:
    """It notices damage. Whoever changes a model on purpose can compute it too."""
    described = {name: value for name, value in fields.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _damaged_file(folder: Path, fields: dict[str, Any]) -> str | None:
    if fields["format"] > 1 or "checksum" in fields:
        if fields.get("checksum") != _checksum(fields):
            return DESCRIPTION
        if (folder / PROGRAM).exists() and checksum_of(folder / PROGRAM) != fields["program_sha256"]:
            return PROGRAM
    elif (folder / CARD).exists():  # Format 1 has no checksum over its description, but its card repeats it.
        details = (folder / CARD).read_text("utf-8", "replace").rpartition("\n## Details\n")[2]
        with suppress(ValueError):  # A card that was rewritten by hand says nothing about the description.
            if json.JSONDecoder().raw_decode(details.strip())[0] != fields:
                return DESCRIPTION
    if checksum_of(folder / WEIGHTS) != fields["sha256"]:
        return WEIGHTS
    with safe_open(folder / WEIGHTS, "pt") as weights:
        dimensions = weights.get_tensor("dimensions").tolist() if "dimensions" in weights.keys() else None  # noqa: SIM118
    return None if dimensions in (None, [len(fields["classes"]), *fields["image_shape"]]) else DESCRIPTION


def publish(run_folder: Path, folder: Path) -> None:
    """Copy the model and its description, and nothing else of the run's private folder."""
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with replacing(folder) as scratch:
            scratch.mkdir()
            for file in filter(Path.exists, (run_folder / name for name in (WEIGHTS, PROGRAM, DESCRIPTION, CARD))):
                shutil.copyfile(file, scratch / file.name)


def model_files(model: Classifier, image_shape: Sequence[int]) -> dict[str, bytes]:
    files = {WEIGHTS: save({name: tensor.contiguous() for name, tensor in model.state_dict().items()})}
    assert model.network is not None
    example, batch = torch.zeros(2, *image_shape), {0: torch.export.Dim.DYNAMIC}
    try:
        program = torch.export.export(model.network.eval(), (example,), dynamic_shapes=(batch,))
    except Exception as error:  # Tracing fails with many unrelated types.
        notify(f"torch.export cannot trace this model ({type(error).__name__}), so only its weights are saved.")
        return files
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    content = io.BytesIO()
    torch.export.save(program, content)
    return files | {PROGRAM: content.getvalue()}
