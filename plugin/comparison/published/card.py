"""A model's description: `model.json` for programs, and `MODELCARD.md` for people.

Both hold only settings that the guarantee treats as public. No figure that was measured on private images is in them.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning_wgt.common.files import checksum_of, replacing, write_file
from lightning_wgt.comparison.published.model_files import PROGRAM, WEIGHTS
from lightning_wgt.errors import UsageError

FORMAT = 1
DESCRIPTION, CARD = "model.json", "MODELCARD.md"
_NOT_PRIVATE = "NOT PRIVATE. This model was trained without a guarantee, and can reveal its training images."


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

    @classmethod
    def load(cls, folder: Path) -> "Description":
        """Refuses a folder whose weights are not those that it describes."""
        try:
            fields = json.loads((folder / DESCRIPTION).read_bytes())
            if fields["format"] > FORMAT:
                raise UsageError(f"The model {folder} has format {fields['format']}. Upgrade lightning-wgt to use it.")
            if checksum_of(folder / WEIGHTS) != fields["sha256"]:
                raise UsageError(f"{folder / WEIGHTS} is damaged, or is of another model. Copy the folder again.")
            return cls(**{name: fields[name] for name in cls.__dataclass_fields__ if name in fields})
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{folder} is not a model's folder ({error}). Give one of those under models/ in a comparison's output."
            ) from error

    def write(self, folder: Path) -> None:
        """Describe the weights that `folder` holds."""
        about: dict[str, Any] = {"version": version("lightning-wgt"), "sha256": checksum_of(folder / WEIGHTS)}
        fields = json.dumps({"format": FORMAT, **asdict(self), **about}, indent=2, ensure_ascii=False)
        write_file(folder / DESCRIPTION, fields.encode(errors="replace"))
        write_file(folder / CARD, self._card(fields, has_program=(folder / PROGRAM).exists()).encode(errors="replace"))

    def _card(self, fields: str, *, has_program: bool) -> str:
        channels, height, width = self.image_shape
        black, white = self.intensity_range or ("the lowest value of their type", "the highest")
        return "\n\n".join([
            "# Image classifier",
            f"It gives each image {'any number' if self.multilabel else 'one'} of {len(self.classes)} classes, which "
            "are named under Details. It has not been validated for diagnosis.",
            "## Guarantee",
            self.statement or _NOT_PRIVATE,
            "Anything else that is published from the same images, such as another run's model, adds to ε. This card "
            "gives no accuracy, because a figure that is measured on private images lies outside ε. Test the model on "
            "images of your own before you rely on it.",
            "## Use",
            "    lightning-wgt predict --model FOLDER --data scans/ --out predictions.csv",
            f"Images are made {'grey' if channels == 1 else 'colour'} and resized to {height}×{width} pixels. Stored "
            f"values are scaled so that {black} becomes 0 and {white} becomes 1.",
            *[f'With torch alone, `torch.export.load("{PROGRAM}").module()` maps a batch of such images, channels '
              f"first, to one logit for each class. A {'sigmoid' if self.multilabel else 'softmax'} makes "
              "probabilities of them."] * has_program,
            "## Details",
            # As indented JSON, class names cannot turn into markup.
            "\n".join(f"    {line}" for line in fields.splitlines()) + "\n",
        ])  # fmt: skip


def publish(run_folder: Path, folder: Path) -> None:
    """Copy the model and its description, and nothing else of the run's private folder."""
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with replacing(folder) as scratch:
            scratch.mkdir()
            for file in filter(Path.exists, (run_folder / name for name in (WEIGHTS, PROGRAM, DESCRIPTION, CARD))):
                shutil.copy(file, scratch)
