"""`MODELCARD.md`: the guarantee, and all that is needed to use a model without this package."""

from collections.abc import Collection
from typing import Any

from lightning_wgt.data.framing import FramingStep
from lightning_wgt.privacy.statements import NO_GUARANTEE
from lightning_wgt.publishing.export import INPUT, ONNX, OUTPUT, PROGRAM


def model_card(about: Any, fields: str, exports: Collection[str]) -> str:
    """`about` is the model's `Description`, and `fields` the text of its `model.json`."""
    can_predict = about.is_preprocessing_known and (about.architecture or ONNX in exports)
    return "\n\n".join([
        "# Image classifier",
        f"It gives each image {'one' if about.task.one_class_each else 'any number'} of {len(about.classes)} "
        "classes, which are named under Details. It has not been validated for diagnosis.",
        "## Guarantee",
        about.statement or NO_GUARANTEE,
        "Anything else that is published from the same images, such as another run's model, adds to ε. This card "
        "gives no accuracy, because a figure that is measured on private images lies outside ε. Test the model on "
        "images of your own before you rely on it.",
        "## Use",
        *["    lightning-wgt predict --model FOLDER --data scans/ --out predictions.csv"] * bool(can_predict),
        _preprocessing(about) if about.is_preprocessing_known else
        "The model takes images as its module did, after its owner's own preprocessing. That does more than resize, "
        "crop and scale, or could not be followed, so ask the owner for it.",
        *[f"`{ONNX}` maps `{INPUT}`, a float32 batch of any size of such images with their channels first, to "
          f"`{OUTPUT}`, with one for each class. A {about.task.activation} makes probabilities of them."
          ] * (ONNX in exports),
        *["This is all that it takes for an 8-bit picture:", _example(about)]
        * (ONNX in exports and about.is_preprocessing_known and not about.intensity_range),
        *[f'With torch alone, `torch.export.load("{PROGRAM}").module()` maps such a batch to the logits. Loading that '
          "file can run code, so do it only if you trust its source."] * (PROGRAM in exports),
        *["`weights.safetensors` is the `state_dict` of the owner's module."] * (about.architecture is None),
        "## Details",
        # As indented JSON, class names cannot turn into markup.
        _indented(fields) + "\n",
    ])  # fmt: skip


def _indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def _steps(about: Any) -> list[FramingStep]:
    steps, last = [FramingStep(*step) for step in about.framing], FramingStep("bilinear", about.image_shape[1:])
    return steps if steps and list(steps[-1].sides) == list(last.sides) else [*steps, last]


def _preprocessing(about: Any) -> str:
    inverted = "MONOCHROME1" if about.old_reading else "MONOCHROME1 or the PresentationLUTShape INVERSE"
    colours = "made grey (0.299 R + 0.587 G + 0.114 B)" if about.image_shape[0] == 1 else "made colour"
    return (
        f"{_scaling(about)} Values past either end are clipped, and DICOM with {inverted} is inverted. Transparent "
        f"pixels are laid on black. Images are then {colours}, {', '.join(map(str, _steps(about)))}, and rounded to 8 "
        "bits, or to 16 if their file has more than 8. Any normalisation is a part of the model."
    )


def _scaling(about: Any) -> str:
    if about.intensity_range:
        black, white = about.intensity_range
        return f"Values are scaled so that {black:g} becomes 0 and {white:g} becomes 1, after DICOM's rescale."
    return (
        "Values are scaled so that the lowest that a file's type or stated depth allows becomes 0, and the highest "
        "1. Floats stay as they are. CT in DICOM runs from −1024 to 3071 Hounsfield units"
    ) + (
        ", if it has rescale tags."
        if about.old_reading
        else ". Grey DICOM that would span under a tenth of its range, or is signed and not CT, is scaled by its "
        "own window, or else from its lowest to its highest value."
    )


def _example(about: Any) -> str:
    lines = [
        "import onnxruntime, torch",
        "from PIL import Image",
        "from torchvision.transforms import InterpolationMode as Filter, functional as F",
        "",
        'image = F.to_tensor(Image.open("scan.png").convert("RGB"))',
    ]
    if about.image_shape[0] == 1:
        lines.append("image = torch.tensordot(torch.tensor([0.299, 0.587, 0.114]), image, 1)[None]")
    for kind, sides in _steps(about):
        mode = "NEAREST_EXACT" if kind == "nearest" else kind.upper()
        call = (
            f"center_crop(image, {list(sides)})" if kind == "crop" else f"resize(image, {list(sides)}, Filter.{mode})"
        )
        lines.append(f"image = F.{call}.clamp(0, 1)")
    activation = "softmax(dim=1)" if about.task.activation == "softmax" else "sigmoid()"
    lines += [
        "batch = (image[None] * 255).round() / 255",
        f'(logits,) = onnxruntime.InferenceSession("{ONNX}").run(None, {{"{INPUT}": batch.numpy()}})',
        f"probabilities = torch.from_numpy(logits).{activation}",
    ]
    return _indented("\n".join(lines))
