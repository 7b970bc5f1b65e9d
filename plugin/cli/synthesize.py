"""`lightning-wgt synthesize`."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from lightning_wgt.cli.options import method_options, read_options, require_out_apart_from_data
from lightning_wgt.common.files import sole_writer
from lightning_wgt.comparison import out_folder
from lightning_wgt.data.reading import Reader, require_classes
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import MANIFEST, require_room_for_release
from lightning_wgt.privacy.events import Budget


def run(options: Namespace) -> None:
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {options.device!r}. Use cpu, or cuda where there is a GPU.") from error
    job = Job(Budget(options.epsilon, options.delta), Method.of(method_options(options)), device=device)
    out = options.out.resolve()
    _require_room(out)
    require_out_apart_from_data(options)
    images = Reader(options.data, read_options(options)).read("train")
    if not options.unlabelled:
        require_classes(images)
    with _holding(out):
        release = job.run(images, _work_folder(out), before_spending=lambda: require_room_for_release(out))
        release.save(out)
        shutil.rmtree(_work_folder(out), ignore_errors=True)
    print(f"Wrote {len(release)} synthetic images to {options.out}.\n{release.statement}")


def _work_folder(out: Path) -> Path:
    """It lets a killed run go on without spending again, and lies beside `out`, which must hold nothing private."""
    return out.with_name(f"{out.name}.private-work")


def _require_room(out: Path) -> None:
    """A killed run may have left some of its release's files, which the next one completes."""
    if (out / out_folder.SETTINGS).exists():
        raise UsageError(f"{out} holds a comparison, which is private. Choose another --out for a release.")
    if (out / MANIFEST).exists() or not _work_folder(out).exists():
        require_room_for_release(out, create=False)


@contextmanager
def _holding(out: Path) -> Iterator[None]:
    """The lock lies outside the work folder, so that it still holds while that is deleted."""
    lock_file = out.with_name(f".{out.name}.lock")
    try:
        with sole_writer(out, lock_file):
            _require_room(out)
            yield
    finally:
        # Deleting a lock can admit two holders. Once there is a release, both are refused.
        if (out / MANIFEST).exists():
            with suppress(OSError):
                lock_file.unlink()
