"""Small copies of five public data sets' layouts, with their real headers and folders and made-up images."""

import csv
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

NIH_FINDINGS = ["Effusion", "Mass", "Nodule"]
ISIC_CLASSES = ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"]
CHEXPERT_FINDINGS = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]


def save(file, number, bars=(), mode="L", size=(16, 16)):
    """A noisy image that no other number gives, with a bright bar for each of `bars`."""
    pixels = np.random.default_rng(number).integers(0, 60, (16, 16), dtype=np.uint8)
    for bar in bars:
        pixels[1 + 4 * bar : 3 + 4 * bar] += 180
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize(size).convert(mode).save(file)
    return file


def save_dicom(file, values, **tags):
    """A grey DICOM file that is signed if `values` are."""
    header, values = pydicom.Dataset(), np.asarray(values)
    header.SOPClassUID, header.SOPInstanceUID = pydicom.uid.MRImageStorage, pydicom.uid.generate_uid()
    header.set_pixel_data(values, tags.pop("PhotometricInterpretation", "MONOCHROME2"), 8 * values.itemsize)
    header.update({"Modality": "MR", **tags})
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    header.save_as(file, enforce_file_format=True)
    return Path(file)


def slices(patients, root="data"):
    """A signed MR slice for each entry of `patients`, in two class folders."""
    for number, patient in enumerate(patients):
        values = (np.arange(64).reshape(8, 8) * (number + 7) % 997).astype("i2")
        save_dicom(f"{root}/class{number % 2}/{number:03}.dcm", values, PatientID=patient)
    return root


def boxes():
    """A manifest that lists each of 12 files on two rows."""
    for number in range(12):
        Image.fromarray((np.arange(64).reshape(8, 8) * (number + 3) % 251).astype("u1")).save(f"{number}.png")
    write_rows(Path("boxes.csv"), "path,label", [[f"{row // 2}.png", "ab"[row // 2 % 2]] for row in range(24)])
    return "boxes.csv"


def write_rows(file, header, rows):
    with file.open("w", newline="") as table:
        csv.writer(table).writerows([header.split(","), *rows])


# Each returns what a reader must find: for every row its file, its labels and its patient.


def nih(root, patients=24):
    root, rows, expected, chance = Path(root, "nih"), [], [], np.random.default_rng(0)
    for number in range(2 * patients):
        patient, visit = divmod(number, 2)
        bars = chance.permutation(np.flatnonzero(chance.random(3) < 0.35)).tolist()
        name, findings = f"{patient + 1:08}_{visit:03}.png", [NIH_FINDINGS[bar] for bar in bars] or ["No Finding"]
        file = save(root / f"images_{1 + number % 3:03}/images" / name, number, bars, "L" if number % 7 else "RGBA")
        rows.append(
            [name, "|".join(findings), visit, patient + 1, 20 + patient % 60, "M", "PA", 2682, 2749, 0.1, 0.1, ""]
        )
        expected.append((file, set(findings), patient))
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    write_rows(
        root / "Data_Entry_2017.csv", header + "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],", rows
    )
    (root / "test_list.txt").write_text(f"{name}\n")
    return expected


def ham10000(root):
    root, rows, expected = Path(root, "ham10000"), [], []
    for number in range(12):
        name, label = f"ISIC_{24306 + number:07}", ["bkl", "nv", "mel"][number // 2 % 3]
        file = save(root / f"HAM10000_images_part_{1 + number % 2}/{name}.jpg", number, mode="RGB", size=(24, 18))
        rows.append([f"HAM_{number // 2:07}", name, label, "histo", "" if number == 3 else 80.0, "male", "scalp"])
        expected.append((file, {label}, number // 2))
    write_rows(root / "HAM10000_metadata.csv", "lesion_id,image_id,dx,dx_type,age,sex,localization", rows)
    return expected


def aptos(root):
    # Some of the real names look like numbers with an exponent.
    root, names = Path(root, "aptos"), ["7e9458de5707", "1234567890e1", *(f"000c1434d8{n:02x}" for n in range(8))]
    files = [save(root / f"train_images/{name}.png", n, mode="RGB", size=(20 + n, 16)) for n, name in enumerate(names)]
    save(root / "test_images/0005cfc8afb6.png", 99, mode="RGB")
    write_rows(root / "train.csv", "id_code,diagnosis", [[name, number % 5] for number, name in enumerate(names)])
    return [(file, {str(number % 5)}, None) for number, file in enumerate(files)]


def isic(root):
    root, rows, expected = Path(root, "isic"), [], []
    for number in range(16):
        name = f"ISIC_{number:07}" + "_downsampled" * (number == 5)
        file = save(root / f"ISIC_2019_Training_Input/{name}.jpg", number, mode="RGB", size=(16 + number, 16))
        rows.append([name, *(float(column == number % 8) for column in range(9))])
        expected.append((file, {ISIC_CLASSES[number % 8]}, None))
    (root / "ISIC_2019_Training_Input/LICENSE.txt").write_text("A licence")
    write_rows(root / "ISIC_2019_Training_GroundTruth.csv", f"image,{','.join(ISIC_CLASSES)},UNK", rows)
    return expected


def chexpert(root):
    """Uncertain findings are among those that it returns."""
    top, rows, expected, chance = "CheXpert-v1.0-small", [], [], np.random.default_rng(0)
    for number in range(18):
        path = f"{top}/train/patient{number // 3 + 1:05}/study{number % 3 + 1}/view1_frontal.jpg"
        cells = chance.choice(["1.0", "0.0", "-1.0", ""], 5).tolist()
        rows.append([path, "Female", 68, "Frontal", "AP", "", *cells])
        findings = {name for name, cell in zip(CHEXPERT_FINDINGS, cells, strict=True) if "1" in cell}
        expected.append((save(Path(root, path), number, size=(16 + number, 16)), findings, number // 3))
    header = f"Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,{','.join(CHEXPERT_FINDINGS)}"
    write_rows(Path(root, top, "train.csv"), header, rows)
    return expected
