import inspect
from dataclasses import fields

import pytest

import lightning_wgt as lw
from lightning_wgt.cli import arguments
from lightning_wgt.data.options import ReadOptions

NAMES = {field.name for field in fields(ReadOptions)} - {
    "labelled",
    "purpose",
    "old_reading",
    "framing",
    "joins_channels",
}


@pytest.mark.parametrize("name", ["read_images", "ImageDataModule", "PEDataModule", "synthesize"])
def test_whatever_reads_a_source_takes_every_option(name):
    assert inspect.signature(getattr(lw, name)).parameters.keys() >= NAMES


@pytest.mark.parametrize("words", ["compare --epsilon 1", "synthesize --epsilon 1", "inspect"])
def test_every_command_that_reads_a_source_has_a_flag_for_every_option(words):
    assert vars(arguments.parse([*words.split(), "--data", "scans", "--out", "out"])).keys() >= NAMES
