"""Class names, drawn in fonts."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from lightning_wgt.errors import UsageError
from lightning_wgt.synthesis.generators.base import Generator
from lightning_wgt.synthesis.generators.plain import Warp, sampling_grid, smooth_fields

_BUNDLED = (
    "DejaVuSans*.ttf",
    "DejaVuSerif*.ttf",
    "STIXGeneral*.ttf",
    "cm[rb]10.ttf",
    "cmss10.ttf",
    "cmtt10.ttf",
    "cmti10.ttf",
)
_CANVAS, _GLYPH = 96, 64
_KNOTS = 5
# A sample is: label, font, whether the ink is dark, and then traits that start as unit normal.
_LABEL, _FONT, _DARK, _TRAITS = 0, 1, 2, 3
_TRAIT_SIZES = (6, 2 * _KNOTS * _KNOTS, _KNOTS * _KNOTS, 1, 1, 3, 3)
_PEN_RADIUS = 3.5
# Each form is its strokes, and each stroke a smooth curve through points x,y on a grid of about 6 by 9.
_FORMS = {
    "0": ["3,0 .5,2 0,5.5 2.5,9 5.5,7 6,3 3,0"],
    "1": ["3,0 3,9", "1,2.5 3,0; 3,0 3,9", "1,2 3,0; 3,0 3,9; .5,9 5.5,9"],
    "2": [".5,2 3,0 5.3,2 3.5,6 0,9; 0,9 7,9", "1,1.5 3.5,0 5.5,2.5 4,7 1.3,9 0,7.7 1.8,6.2 4.5,7.3 7,8.7"],
    "3": [".5,1 3,0 5,1.8 2.3,4.2; 2.3,4.2 5.6,5.7 4,8.6 0,8.2"],
    "4": ["1.2,0 0,5; 0,5 6.5,4.8; 5,0 4.6,9", ".6,0 0,3.7 2,5 5,4; 5.3,0 4.8,9"],
    "5": ["6.5,0 1.2,.3; 1.2,.3 .7,4; .7,4 3.7,3.8 5.3,6.3 3.2,9 0,8", "7,0 3,.5 1,2.7 4.4,5.3 3.5,8.6 0,8.3"],
    "6": ["4.5,0 1.3,3 .2,7 2.6,9 5.4,7 4,4.8 1.8,6 1,8"],
    "7": ["0,.3 6,0; 6,0 2.5,9", "0,.3 6,0; 6,0 2.5,9; 1.5,5 7,4.7", "0,2.5 .3,.3; .3,.3 6,0; 6,0 3.5,9"],
    "8": ["5,1 3,0 .8,1.8 3,4.5 5.2,7 3,9 .7,7.2 3,4.4 5.4,1.2"],
    "9": ["5.3,1.2 3,0 .3,2.4 2,4.6 5.3,2.5; 5.4,.8 4.5,9"],
}


class Glyphs(Generator):
    """For digits, letters and other signs. A sample is a font, a deformation, a stroke width and two colours.

    Args:
        fonts: Font files. By default those that matplotlib ships, and for digits a font of pen strokes.
        texts: What to draw for each class. By default its name.
    """

    def __init__(
        self, fonts: Sequence[str | os.PathLike[str]] | None = None, texts: Sequence[str] | None = None
    ) -> None:
        self.fonts, self.texts = fonts and [os.fspath(font) for font in fonts], texts

    def prepare(self, classes: Sequence[str], image_shape: tuple[int, int, int], device: torch.device) -> None:
        super().prepare(classes, image_shape, device)
        texts = classes if self.texts is None else self.texts
        if len(texts) != len(classes):
            raise UsageError(f"Glyphs has {len(texts)} texts for {len(classes)} classes. Give one for each.")
        fonts = [Path(font) for font in self.fonts or _bundled_fonts()]
        self._shapes = [_distance_maps(text, fonts, with_pen=not self.fonts) for text in texts]

    def random(self, label: int, n: int) -> torch.Tensor:
        choices = [torch.full((n,), label), torch.randint(len(self._shapes[label]), (n,)), torch.randint(2, (n,))]
        return torch.cat([torch.stack(choices, dim=1).float(), torch.randn(n, sum(_TRAIT_SIZES))], dim=1)

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        if samples.ndim == 4:  # Guided votes pass images.
            return Warp().vary(samples, scale)
        varied = samples.clone()
        fresh = self.random(int(samples[0, _LABEL]), len(samples))
        for choice, chance in ((_FONT, 0.5 * scale), (_DARK, 0.02 * scale)):
            varied[:, choice] = torch.where(torch.rand(len(samples)) < chance, fresh[:, choice], samples[:, choice])
        step = 0.7 * scale
        varied[:, _TRAITS:] = (1 - step**2 / 2) ** 0.5 * samples[:, _TRAITS:] + step * fresh[:, _TRAITS:]
        return varied

    def render(self, samples: torch.Tensor) -> torch.Tensor:
        if samples.ndim == 4:
            return samples
        channels, *sides = self.image_shape
        affine, bend, pressure, width, softness, ink, paper = samples[:, _TRAITS:].split(_TRAIT_SIZES, dim=1)
        grid = sampling_grid(affine.reshape(-1, 2, 3), 1.3 * bend.reshape(-1, 2, _KNOTS, _KNOTS), sides)
        maps = torch.stack([self._shapes[label][font] for label, font in samples[:, [_LABEL, _FONT]].long().tolist()])
        depth = torch.nn.functional.grid_sample(maps[:, None], grid, padding_mode="border", align_corners=False)
        # Where the pressure is very low, a stroke is left out.
        depth = depth + 4 * (smooth_fields(pressure.reshape(-1, 1, _KNOTS, _KNOTS), sides) + 1).clamp(max=0)
        edge = _CANVAS / min(sides) / 4 * (0.25 * softness).exp()
        cover = ((depth + (1.2 * width + 0.5).clamp(-1, 5)[..., None, None]) / edge[..., None, None]).sigmoid()
        light, dark = (
            (base + 0.2 * shade[:, :channels, None, None]).clamp(0, 1) for base, shade in ((1.2, ink), (-0.2, paper))
        )
        cover = torch.where(samples[:, _DARK, None, None, None] > 0, 1 - cover, cover)
        return dark + (light - dark) * cover


def _bundled_fonts() -> list[Path]:
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return sorted(font for pattern in _BUNDLED for font in folder.glob(pattern) if "Display" not in font.name)


def _skeleton(shape: np.ndarray) -> np.ndarray:
    """Thinning: peel pixels off each side in turn, unless that would cut or shorten a line."""
    from scipy.ndimage import binary_hit_or_miss

    edge, corner = np.array([[0, 0, 0], [2, 1, 2], [1, 1, 1]]), np.array([[2, 0, 0], [1, 1, 0], [2, 1, 2]])
    patterns = [np.rot90(pattern, turns) for turns in range(4) for pattern in (edge, corner)]
    before = ~shape
    while not np.array_equal(shape, before):
        before = shape
        for pattern in patterns:
            shape = shape & ~binary_hit_or_miss(shape, pattern == 1, pattern == 0)
    return shape


def _distance_maps(text: str, fonts: list[Path], *, with_pen: bool) -> torch.Tensor:
    """For each font that has the text's characters, how far each pixel lies inside the strokes.

    Each font gives its own shape, and the path of its main strokes as an even pen would draw it.
    """
    from matplotlib.ft2font import FT2Font
    from scipy.ndimage import distance_transform_edt

    maps = []
    for path in fonts:
        try:
            face, font = FT2Font(str(path)), ImageFont.truetype(path, 128)
        except (OSError, RuntimeError) as error:
            raise UsageError(f"Cannot read the font {path}: {error}.") from error
        left, top, right, bottom = map(int, font.getbbox(text))
        if bottom <= top or not all(face.get_char_index(ord(character)) for character in text):
            continue
        drawn = Image.new("L", (right - left, bottom - top))
        ImageDraw.Draw(drawn).text((-left, -top), text, fill=255, font=font)
        drawn = drawn.crop(drawn.getbbox())
        width, height = (max(1, side * _GLYPH // max(drawn.size)) for side in drawn.size)
        drawn = drawn.resize((width, height))
        canvas = Image.new("L", (_CANVAS, _CANVAS))
        canvas.paste(drawn, ((_CANVAS - drawn.width) // 2, (_CANVAS - drawn.height) // 2))
        inside = np.asarray(canvas) > 100
        maps.append(np.where(inside, distance_transform_edt(inside) - 0.5, 0.5 - distance_transform_edt(~inside)))
        maps.append(_PEN_RADIUS - distance_transform_edt(~_skeleton(maps[-1] > 0.15 * maps[-1].max())))
    if with_pen and (paths := pen_paths(text, _GLYPH - round(2 * _PEN_RADIUS), _CANVAS)):
        # A random sample is as likely written as printed.
        maps += [_PEN_RADIUS - distance_transform_edt(~path) for path in paths] * (len(maps) // len(paths))
    if not maps:
        raise UsageError(f"No font can draw {text!r}. Pass Glyphs(fonts=[...]) or Glyphs(texts=[...]).")
    return torch.tensor(np.stack(maps), dtype=torch.float32)


def pen_paths(text: str, height: int, canvas: int) -> list[NDArray[np.bool_]]:
    """For each way to write `text`, the pixels that the pen's middle passes. None if the font lacks it.

    This is a font of digits as a pen draws them. No bundled font has the open 4, the crossed 7 or the looped 2.
    """
    from scipy.interpolate import CubicSpline

    paths = []
    for form in _FORMS.get(text, ()):
        strokes = [np.array([point.split(",") for point in stroke.split()], float) for stroke in form.split(";")]
        points = np.concatenate([CubicSpline(np.linspace(0, 1, len(s)), s)(np.linspace(0, 1, 400)) for s in strokes])
        middle = (points.min(axis=0) + points.max(axis=0)) / 2
        across, down = ((points - middle) / np.ptp(points[:, 1]) * height + canvas / 2).round().astype(int).T
        paths.append(np.zeros((canvas, canvas), bool))
        paths[-1][down, across] = True
    return paths
