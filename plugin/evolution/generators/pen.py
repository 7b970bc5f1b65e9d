"""A font of digits as a pen draws them. No bundled font has the open 4, the crossed 7 or the looped 2."""

import numpy as np
from numpy.typing import NDArray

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


def pen_paths(text: str, height: int, canvas: int) -> list[NDArray[np.bool_]]:
    """For each way to write `text`, the pixels that the pen's middle passes. None if the font lacks it."""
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
