"""`lightning-wgt synthesize`."""

import shutil
from argparse import Namespace

import torch

from lightning_wgt.cli.options import method_options, read_options
from lightning_wgt.data.reading import Reader, require_classes
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.release import require_room_for_release
from lightning_wgt.evolution.synthesis import Job
from lightning_wgt.privacy.events import Budget


def run(options: Namespace) -> None:
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {options.device!r}. Use cpu, or cuda where there is a GPU.") from error
    job = Job(Budget(options.epsilon, options.delta), Method.of(method_options(options)), device=device)
    out = options.out.resolve()
    # The work folder lies beside --out, which must hold nothing private. It lets a killed run go on without
    # spending again.
    work = out.with_name(f"{out.name}.private-work")
    if not work.exists():
        require_room_for_release(out, create=False)
    images = Reader(options.data, read_options(options)).read("train")
    if not options.unlabelled:
        require_classes(images)
    release = job.run(images, work, before_spending=lambda: require_room_for_release(out))
    release.save(out)
    shutil.rmtree(work, ignore_errors=True)
    print(f"Wrote {len(release)} synthetic images to {options.out}.\n{release.statement}")
