"""Made-up pictures and volumes with a bright ball in each, their masks, and the ball's radius."""

from pathlib import Path

import nibabel
import numpy as np
from PIL import Image


def ball(sides, seed):
    """An image in [0, 1], its mask with the values 0 and 1, and the radius."""
    generator = np.random.default_rng(seed)
    radius = generator.uniform(0.15, 0.33) * min(sides)
    centre = [generator.uniform(radius, side - radius) for side in sides]
    mask = sum((axis - own) ** 2 for axis, own in zip(np.indices(sides), centre, strict=True)) < radius**2
    return 0.15 + 0.6 * mask + 0.2 * generator.random(sides), mask.astype(np.uint8), radius


def pictures(folder, count=60, sides=(24, 32), patients=True):
    """Returns the manifest, which has the columns mask and radius."""
    lines = ["path,mask,radius" + ",patient" * patients]
    for kind in ("images", "masks"):
        Path(folder, kind).mkdir(parents=True)
    for n in range(count):
        image, mask, radius = ball(sides, n)
        Image.fromarray((255 * image).astype(np.uint8)).save(Path(folder, f"images/{n}.png"))
        Image.fromarray(255 * mask).save(Path(folder, f"masks/{n}.png"))
        lines.append(f"images/{n}.png,masks/{n}.png,{1000 + 10 * radius:.2f}" + f",p{n // 2}" * patients)
    Path(folder, "labels.csv").write_text("\n".join(lines))
    return str(Path(folder, "labels.csv"))


def save_volume(file, values, affine=None):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), file)


def decathlon(folder, count=40, sides=(12, 16, 12), affine=None):
    for n in range(count):
        image, mask, _ = ball(sides, n)
        save_volume(f"{folder}/imagesTr/case{n}.nii.gz", (900 * image).astype(np.float32), affine)
        save_volume(f"{folder}/labelsTr/case{n}.nii.gz", mask, affine)
    return str(folder)
