"""`PEDataModule` on a user's own data module or data set."""

from collections import namedtuple

import numpy as np
import own_modules as own
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import accuracy, trainer
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from lightning_wgt import PEDataModule, UsageError
from lightning_wgt.data.images import unit_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.data.records import Scale
from lightning_wgt.data.value_ranges import Extremes
from lightning_wgt.dpsgd.loaders import units_of
from lightning_wgt.models import Classifier

FEW = {"method": {"images": 200}}


def normalised(images):
    return (images - 0.3) / 0.2


@pytest.mark.parametrize("wrap", [lambda records: records, own.Loaders])
def test_a_module_that_learns_from_synthetic_records_works_on_the_real_normalised_ones(wrap):
    data = PEDataModule(wrap(own.tensors(change=normalised)), 8.0, **FEW)
    trainer(max_epochs=3).fit(module := own.Linear(), data)
    images = torch.cat([images for images, _ in data.train_dataloader()])
    assert (float(images.min()), float(images.max())) == pytest.approx((-1.5, 3.5), abs=0.3)
    assert accuracy(module, own.tensors(seed=2, change=normalised)) > 0.95
    assert (
        "read off the private files: the number of channels, the class names, the intensity" in data.release.statement
    )


Record = namedtuple("Record", ["image", "label", "file"])
FORMS = {
    "a dict with more": lambda x, y: {"pixel_values": x, "labels": y, "age": 77, "meta": {"name": "Secret"}},
    "a named tuple": lambda x, y: Record(x.double(), y.float()[None], "Secret.png"),
    "an array": lambda x, y: ((255 * x).byte().permute(1, 2, 0).numpy(), np.int32(y)),
    "no channel axis": lambda x, y: [255 * x[0], int(y)],
    "a picture": lambda x, y: {"scan": Image.fromarray((255 * x[0]).byte().numpy()), "diagnosis": int(y)},
}


class Formed(Dataset):
    def __init__(self, form):
        self.records, self.form = own.tensors((40, 40)), form

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return FORMS[self.form](*self.records[index])


def described(value):
    if isinstance(value, dict | tuple | list):
        return type(value), [described(own) for own in (value.items() if isinstance(value, dict) else value)]
    return type(value), *(
        getattr(value, name, None) for name in ("shape", "dtype", "mode" * isinstance(value, Image.Image))
    )


@pytest.mark.parametrize("form", FORMS)
def test_synthetic_records_have_the_form_of_the_real_ones_and_none_of_their_fields(form):
    data = PEDataModule(own.Loaders(real := Formed(form), real, 10, collate_fn=list), 8.0, **FEW)
    batch = next(iter(data.train_dataloader()))
    assert (len(batch), described(batch[0])) == (10, described(real[0]))
    assert not any(
        secret in str({**batch[0], "pixel_values": 0} if "dict" in form else batch[0])
        for secret in ("Secret", "77,")[: 1 + ("dict" in form)]
    )


class WithHooks(own.Loaders):
    outputs = 2

    def __init__(self):
        super().__init__(collate_fn=self.collate)

    def collate(self, records):
        return dict(zip("xy", default_collate(records), strict=True))

    def on_after_batch_transfer(self, batch, index):
        return batch["x"] + 10 * self.trainer.training, batch["y"]


def test_they_pass_the_user_s_collation_and_hooks_and_the_data_module_keeps_its_attributes():
    class Watching(own.Linear):
        def training_step(self, batch, batch_idx):
            assert (batch[0].min() >= 10, len(batch[0]), self.trainer.datamodule.outputs) == (True, 32, 2)
            return super().training_step(batch, batch_idx)

    (fitting := trainer(max_steps=2)).fit(Watching(), PEDataModule(WithHooks(), 8.0, **FEW))
    assert fitting.global_step == 2


def test_a_random_split_and_a_random_transform_do_not_cost_a_second_release():
    root = own.scans((40, 40))
    first = PEDataModule(own.Folders(root), 8.0, **FEW).release
    torch.manual_seed(5)
    assert np.array_equal(PEDataModule(own.Folders(root), 8.0, **FEW).release.take([0]), first.take([0]))


def test_the_classifier_takes_a_data_set_of_dicts_as_before():
    trainer(max_steps=2).fit(model := Classifier(), PEDataModule(Formed("a dict with more"), 8.0, **FEW))
    assert model.hparams["image_shape"] == [1, 12, 12]


def test_a_range_that_one_record_decides_is_refused_until_it_is_given():
    records = own.tensors(change=normalised)
    records.tensors[0][7, 0, 0, 0] = 9
    with pytest.raises(UsageError, match="one of them decides it"):
        PEDataModule(own.Loaders(records), 8.0).setup()
    assert len(PEDataModule(own.Loaders(records), 8.0, intensity_range=(-1.5, 3.5), **FEW).release) == 200


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.4, 1, 1, 1.04, 1.3, 2.1, 5])] * 3), min_size=2, max_size=14))
def test_an_accepted_range_stays_the_same_without_any_one_patient(rows):
    values, patients = np.array(rows), np.arange(len(rows)) // 2

    def found(kept):
        extremes = Extremes(-values[kept, :1].repeat(2, 1), values[kept, 1:], patients[kept])
        return extremes.lie_within(Scale((-1.0,), (1.0,))) or extremes.scale(), extremes.objection

    whole, objection = found(patients >= 0)
    for patient in () if objection else np.unique(patients):
        assert found(patients != patient)[0] == whole


class Listed(Dataset):
    def __init__(self, records, **lists):
        self.records = records
        vars(self).update(lists)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


@pytest.mark.parametrize("change", [lambda x: x, lambda x: 2 * x - 1, lambda x: (255 * x).byte()])
@pytest.mark.parametrize("key", ["patient_id", "case"])
def test_patients_that_a_dataset_names_are_used_on_every_path(change, key):
    pairs, option = [(change(x), y) for x, y in own.tensors((40, 40))], {"patients": key} if key == "case" else {}
    by_key = Listed([{"image": x, "label": y, key: n // 4} for n, (x, y) in enumerate(pairs)])
    for records in (by_key, Subset(Listed(pairs, **{key: [n // 4 for n in range(80)]}), range(80))):
        assert unit_of(PEDataModule(records, 8.0, **option).real_splits().train) == "patient"
        assert unit_of(PEDataModule(records, 8.0, patients=False).real_splits().train) == "image"
        assert option or len(units_of(DataLoader(records), None, balances=False)[0]) == 20


def test_patients_behind_a_wrapper_or_in_one_part_are_not_passed_over():
    named = Listed(own.tensors((40, 40)), patient_ids=[n // 4 for n in range(80)])
    for records in (Listed(Subset(named, range(60))), named + own.tensors((9, 9), seed=4)):
        with pytest.raises(UsageError, match="whose each record"):
            PEDataModule(own.Loaders(records, records), 8.0).real_splits()


def test_synthetic_records_have_no_key_or_length_of_one_real_record():
    records = [
        {
            "image": x,
            "label": y,
            "codes": {} if n else {"HIV": 1},
            "boxes": torch.ones(1 if n else 7, 4),
            "old": np.True_,
        }
        for n, (x, y) in enumerate(own.tensors((40, 40)))
    ]
    made_up = OwnData({"train": DataLoader(records)}, ReadOptions()).black_record()
    assert (made_up["codes"], made_up["boxes"].shape, made_up["old"]) == ({}, (0, 4), True)


@pytest.mark.parametrize("shape", [(1, 14, 14), (3, 12, 12)])
def test_one_record_may_not_decide_the_size_or_the_channels(shape):
    found = [list(own.tensors((40, 40))) + [(torch.rand(shape), 0)] * count for count in range(3)]
    found = [OwnData({"train": DataLoader(records)}, ReadOptions()).shape_objection for records in found]
    assert list(map(bool, found)) == [False, True, False]


def test_labels_keep_their_numbers():
    data = PEDataModule(Listed([(x, 2 * y) for x, y in own.tensors()]), 8.0, **FEW)
    assert {int(label) for _, label in data.test_dataloader().dataset} == {0, 2}


def test_what_a_batch_hook_remembers_stays_with_one_fit():
    class Remembering(own.Loaders):
        def on_after_batch_transfer(self, batch, index):
            self.seen.append(batch)

    (source := Remembering()).seen = []
    first, second = (PEDataModule(source, 8.0) for _ in range(2))
    assert first.own_data is not second.own_data
    first.on_after_batch_transfer(1, 0)
    assert (first.seen, second.seen, source.seen) == ([1], [], [])
