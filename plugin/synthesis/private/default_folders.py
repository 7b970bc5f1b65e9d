"""Where a run keeps its ledger if the user names no folder. An accident must not spend the budget a second time."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_wgt.data.cache_folders import root_of
from lightning_wgt.data.images import ImageSet, is_repeatable
from lightning_wgt.errors import UsageError
from lightning_wgt.files import lock_at, make_folder, write_file
from lightning_wgt.synthesis.generators import Diffusion, Glyphs, Pool, Warp
from lightning_wgt.synthesis.private.cache import digest_of
from lightning_wgt.synthesis.private.job import Job

_UNFINISHED, _FOLDERS = "unfinished", "folders"


@contextmanager
def until_finished(job: Job, images: ImageSet) -> Iterator[Path | None]:
    """A folder that outlasts a killed or failed run, so that the same call goes on. A finished run deletes it."""
    if (folder := _place_for(job, images, _UNFINISHED)) is None:
        yield None
        return
    with lock_at(folder.with_suffix(".lock")):
        yield folder
        # A folder that is half deleted would pass for a damaged one, and refuse the next call.
        shutil.rmtree(folder.rename(folder.with_suffix(f".{secrets.token_hex(4)}.done")), ignore_errors=True)


def require_room_early(job: Job) -> None:
    """Refuse a run that its cohort cannot afford, before any image is read.

    That must wait if some run is on record here, because only the images tell whether it is this one, and paid for.
    """
    cache = root_of(None).parent
    if not any(cache.glob(f"{_UNFINISHED}/*/ledger.jsonl")) and not any(cache.glob(f"{_FOLDERS}/*")):
        job.require_room(None)


def first_used(job: Job, images: ImageSet, folder: Path) -> Path:
    """The folder that this very run had in another working directory, if that is still there. Otherwise `folder`."""
    if (note := _place_for(job, images, _FOLDERS)) is None:
        return folder
    with lock_at(note.with_suffix(".lock")):
        with suppress(FileNotFoundError):
            if any((earlier := Path(os.fsdecode(note.read_bytes()))).glob("**/ledger.jsonl")):
                return earlier
        write_file(note, os.fsencode(folder.absolute()))
    return folder


def _place_for(job: Job, images: ImageSet, kind: str) -> Path | None:
    """A path in the user's cache for these images and settings. None if the run could not be known again by one."""
    # A user's own generator or embedder is known only by its name, and may have been changed since.
    generator, embedder = job.method.generator, job.method.embedder
    is_known = type(generator) in (Warp, Glyphs, Pool, Diffusion) and isinstance(embedder, str)
    is_known &= isinstance(getattr(generator, "model", ""), str)
    if job.insecure_seed is not None or not is_repeatable(images) or not is_known:
        return None
    try:
        make_folder(root := root_of(None).with_name(kind), private=True)
    except UsageError:
        return None
    run = json.dumps([digest_of(images), vars(job.budget), job.settings_for(images), job.method.pretrained])
    return root / hashlib.sha256(run.encode()).hexdigest()[:16]
