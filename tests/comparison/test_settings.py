import json
from dataclasses import replace

import pytest

from lightning_wgt import UsageError
from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.data.options import ReadOptions


def resume(settings, stored):
    (settings.out / "private").mkdir(exist_ok=True)
    content = {"format": 1, "settings": {"command": "compare", "data": ["train", "test"], **stored}}
    (settings.out / out_folder.SETTINGS).write_text(json.dumps(content))
    with out_folder.locked(replace(settings, resume=True, outsiders=0.0), ["train", "test"]):
        pass


def test_a_setting_that_is_newer_than_the_folder_must_have_its_default(tmp_path):
    resume(Settings(tmp_path, [1]), {})
    with pytest.raises(UsageError, match="had another --multilabel"):
        resume(Settings(tmp_path, [1], reading=ReadOptions(multilabel=True)), {})


def test_reading_options_as_the_first_release_stored_them(tmp_path):
    stored = {"size": [8], "classes": ["a", "b"], "intensity_range": [0.0, 9.0]}
    resume(Settings(tmp_path, [1], reading=ReadOptions(**stored)), stored)
    with pytest.raises(UsageError, match="had another --size"):
        resume(Settings(tmp_path, [1], reading=ReadOptions(**stored)), stored | {"size": [8, 6]})
