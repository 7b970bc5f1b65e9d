"""`MODELCARD.md`: the guarantee, and all that is needed to use a model without this package."""

from collections.abc import Collection
from typing import Any

from lightning_wgt.data.framing import FramingStep
from lightning_wgt.data.pixels import PERCENTILES
from lightning_wgt.privacy.statements import NO_GUARANTEE
from lightning_wgt.publishing.export import INPUT, ONNX, OUTPUT, PROGRAM


def model_card(about: Any, fields: str, exports: Collection[str]) -> str:
    """`about` is the model's `Description`, and `fields` the text of its `model.json`."""
    can_predict = about.is_preprocessing_known and (about.architecture or ONNX in exports)
    is_plain = not about.intensity_range and len(about.image_shape) == 3 and not about.patch
    out = "masks/" if about.task.has_masks else "predictions.csv"
    return "\n\n".join([
        f"# Image {'classifier' if about.task.gives_classes else about.task.name}",
        f"{_purpose(about)} It has not been validated for diagnosis.",
        "## Guarantee",
        about.statement or NO_GUARANTEE,
        "Anything else that is published from the same images, such as another run's model, adds to ε. This card "
        "gives no accuracy, because a figure that is measured on private images lies outside ε. Test the model on "
        "images of your own before you rely on it.",
        "## Use",
        *[f"    lightning-wgt predict --model FOLDER --data scans/ --out {out}"] * bool(can_predict),
        _preprocessing(about) if about.is_preprocessing_known else
        "The model takes images as its module did, after its owner's own preprocessing. That does more than resize, "
        "crop and scale, or could not be followed, so ask the owner for it.",
        *[f"`{ONNX}` maps `{INPUT}`, a float32 batch of any size of such images with their channels first, to "
          f"`{OUTPUT}`, {_about_the_output(about)}"
          ] * (ONNX in exports),
        *["This is all that it takes for an 8-bit picture:", _example(about)]
        * (ONNX in exports and about.is_preprocessing_known and is_plain),
        *[f'With torch alone, `torch.export.load("{PROGRAM}").module()` maps such a batch to the logits. Loading that '
          "file can run code, so do it only if you trust its source."] * (PROGRAM in exports),
        *["`weights.safetensors` is the `state_dict` of the owner's module."] * (about.architecture is None),
        "## Details",
        # As indented JSON, class names cannot turn into markup.
        _indented(fields) + "\n",
    ])  # fmt: skip


def _purpose(about: Any) -> str:
    if about.task.has_masks:
        return "It outlines the structures that are named under Details."
    if not about.task.gives_classes:
        return "It gives each image one number, which is named under Details."
    count = "one" if about.task.one_class_each else "any number"
    return f"It gives each image {count} of {len(about.classes)} classes, which are named under Details."


def _about_the_output(about: Any) -> str:
    if not about.task.activation:
        return "which is the number itself."
    if not about.task.has_masks:
        return f"with one for each class. A {about.task.activation} makes probabilities of them."
    return (
        "with a map for the background and for each structure. Resize these linearly to the size of the file, and take "
        "the highest at each pixel."
    ) + (
        f" The model takes windows of {'×'.join(map(str, about.patch))}, which overlap by half. Their maps are "
        "averaged with weights that fall as a sine towards a window's rim."
        if about.patch
        else ""
    )


def _indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def _steps(about: Any) -> list[FramingStep]:
    steps, last = [FramingStep(*step) for step in about.framing], FramingStep("bilinear", about.image_shape[1:])
    return steps if steps and list(steps[-1].sides) == list(last.sides) else [*steps, last]


def _preprocessing(about: Any) -> str:
    if len(about.image_shape) == 4:
        ends = (
            "from {:g} to {:g}".format(*about.intensity_range)
            if about.intensity_range
            else "from its own percentile {:g} to {:g}".format(*PERCENTILES)
        )
        return (
            f"A volume is turned to the nearest RAS orientation. Each channel is scaled to [0, 1] {ends}, and clipped. "
            "A side that is over twice as long as the model's is averaged down to twice that. The whole volume is then "
            f"resized to {'×'.join(map(str, about.image_shape[1:]))} voxels with torch's trilinear filter."
        )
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
    last = (
        f"probabilities = torch.from_numpy(logits).{activation}" if about.task.activation else "number = logits.item()"
    )
    lines += [
        "batch = (image[None] * 255).round() / 255",
        f'(logits,) = onnxruntime.InferenceSession("{ONNX}").run(None, {{"{INPUT}": batch.numpy()}})',
        last,
    ]
    return _indented("\n".join(lines))
