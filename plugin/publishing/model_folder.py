"""A model's description: `model.json` for programs, and `MODELCARD.md` for people.

Both hold only settings that the guarantee treats as public. No figure that was measured on private images is in them.
"""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lightning_wgt.data.framing import FramingStep
from lightning_wgt.errors import UsageError
from lightning_wgt.files import checksum_of, replacing, write_file
from lightning_wgt.publishing.card import model_card
from lightning_wgt.publishing.export import ONNX, PROGRAM
from lightning_wgt.tasks import TASKS, Task, task_for

FORMAT = 3
DESCRIPTION, CARD, WEIGHTS = "model.json", "MODELCARD.md", "weights.safetensors"
_CHECKSUMS = {PROGRAM: "program_sha256", ONNX: "onnx_sha256"}


@dataclass(frozen=True)
class Description:
    classes: list[str]
    image_shape: list[int]
    """The channels, and then the sides."""
    intensity_range: list[float] | None
    architecture: str | None
    """The name of the `Classifier`'s network. Without one, only the exported files hold the model."""
    pretrained: bool
    tune: str
    epsilon: float | None
    delta: float | None
    unit: str
    statement: str | None
    multilabel: bool = False
    old_reading: bool = False
    """Whether its training files were scaled as earlier versions did. That holds for every model of format 1."""
    framing: Sequence[Sequence[Any]] = ()
    """The `FramingStep`s that come before the resize to `image_shape`."""
    is_preprocessing_known: bool = True
    """If not, the exported model takes what the module did, and nothing says how a file becomes that."""
    target: str | None = None
    """The key of its task. Earlier formats say it by `multilabel` alone."""
    patch: Sequence[int] | None = None
    """The sides of the window that slides over an image, if the model does not take the whole."""
    mask_values: Sequence[int] = ()
    """What a predicted mask holds for each class, if that is not its number."""

    @property
    def task(self) -> Task:
        return task_for(self.multilabel, self.target)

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
            if not all(FramingStep(*step).is_valid for step in known.get("framing", ())):
                raise ValueError("its framing is none")
            if known.get("target") not in (None, *TASKS) or not all(
                0 < side <= 1024 for side in known.get("patch") or ()
            ):
                raise ValueError("its task or its patch is none")
            return cls(**known) if fields["format"] > 1 else cls(**known, old_reading=True)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{folder} is not a model's folder ({error}). Give one that publish or compare has written."
            ) from error

    def write(self, folder: Path, *, public: bool = False) -> None:
        """Describe the weights that `folder` holds."""
        about = {"format": FORMAT, **asdict(self), "version": version("lightning-wgt")}
        about["sha256"] = checksum_of(folder / WEIGHTS)
        exports = [name for name in _CHECKSUMS if (folder / name).exists()]
        about |= {key: checksum_of(folder / name) if name in exports else None for name, key in _CHECKSUMS.items()}
        # A name that UTF-8 cannot hold changes here, so the checksum must come after.
        about = json.loads(json.dumps(about, ensure_ascii=False).encode(errors="replace"))
        fields = json.dumps(about | {"checksum": _checksum(about)}, indent=2, ensure_ascii=False)
        write_file(folder / DESCRIPTION, fields.encode(), public=public)
        write_file(folder / CARD, model_card(self, fields, exports).encode(errors="replace"), public=public)


def _checksum(fields: dict[str, Any]) -> str:
    """It notices damage. Whoever changes a model on purpose can compute it too."""
    described = {name: value for name, value in fields.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _damaged_file(folder: Path, fields: dict[str, Any]) -> str | None:
    if fields["format"] > 1 or "checksum" in fields:
        if fields.get("checksum") != _checksum(fields):
            return DESCRIPTION
        for name, key in _CHECKSUMS.items():
            if (folder / name).exists() and checksum_of(folder / name) != fields.get(key):
                return name
    elif (folder / CARD).exists():  # Format 1 has no checksum over its description, but its card repeats it.
        details = (folder / CARD).read_text("utf-8", "replace").rpartition("\n## Details\n")[2]
        with suppress(ValueError):  # A card that was rewritten by hand says nothing about the description.
            if json.JSONDecoder().raw_decode(details.strip())[0] != fields:
                return DESCRIPTION
    if checksum_of(folder / WEIGHTS) != fields["sha256"]:
        return WEIGHTS
    if fields["architecture"] is None:
        return None
    with safe_open(folder / WEIGHTS, "pt") as weights:
        dimensions = weights.get_tensor("dimensions").tolist() if "dimensions" in weights.keys() else None  # noqa: SIM118
    return None if dimensions in (None, [len(fields["classes"]), *fields["image_shape"]]) else DESCRIPTION


def copy_model(run_folder: Path, folder: Path) -> None:
    """Copy the model and its description, and nothing else of the run's private folder."""
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with replacing(folder) as scratch:
            scratch.mkdir()
            for file in filter(
                Path.exists, (run_folder / name for name in (WEIGHTS, PROGRAM, ONNX, DESCRIPTION, CARD))
            ):
                shutil.copyfile(file, scratch / file.name)
