"""The one place where Lightning, torch and torchmetrics are changed, for what their hooks cannot do.

Every change lasts for one Trainer call or less. Since they lean on Lightning's insides, `pyproject.toml` admits one
minor version of it at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PATCHES = {
    # The strategy "wgt"
    "_TrainingEpochLoop._broadcast_sigterm_tensor": "Its global broadcast before every batch would undo WGT's speed.",
    "_SignalConnector._sigterm_notifier_fn": "All ranks must stop at one step, which they agree on in WGT's messages.",
    "_SignalConnector._slurm_sigusr_handler_fn": "A save needs all ranks at one step, and a signal comes at any time.",
    "_TrainingEpochLoop.on_run_start": "A resumed epoch must go on with the batches that it would have seen.",
    "_CheckpointConnector.resume_start": "Sites share no disk, so each looks for rank 0's file name in its own folder.",
    "ModelCheckpoint.save_on_exception": "A save needs all ranks, and after one has failed the others will not come.",
    "OnExceptionCheckpoint.on_exception": "As for ModelCheckpoint.save_on_exception.",
    "_AcceleratorConnector.use_distributed_sampler": "A site with one device has nothing to shard.",
    "_FitLoop.run": "A fit that is restarted after its last step must still run the hooks that end a fit.",
    "ModelCheckpoint.file_exists": "Sites have their own folders, so whether a name is taken is each one's own matter.",
    # DPSGD and the opacus arm
    "Strategy.process_dataloader": "The accountant assumes Poisson sampling, so that replaces the user's shuffling.",
    "_TrainingEpochLoop.on_advance_end": "Calibration must follow every hook of the last step, and precede validation.",
    "_FitLoop.on_run_end": "A fit that is resumed after its last step must be calibrated before its last hooks.",
    "Strategy.training_step": "The user's step must run on one record or patient at a time.",
    "LightningModule._on_before_batch_transfer": "A batch hook could mix records, so it runs with the step instead.",
    "Strategy.batch_to_device": "It calls the other two batch hooks, which also run with the step instead.",
    "LightningModule.log": "Single records' values are collected and logged once. An audit's are dropped.",
    "Metric.forward": "A metric must not carry one record into the next one's step, and cannot run under vmap.",
    "Metric.update": "As for Metric.forward.",
    "Metric.compute": "As for Metric.forward.",
    "Metric.reset": "As for Metric.forward.",
    "Strategy.lightning_module_state_dict": "Buffers leave with a checkpoint, so they are checked for changes first.",
    "Tracking.use_average": "Buffers reach the peers with WGT's average, so they are checked for changes first.",
    "Strategy.reduce": "It would send a site's logged values, or a record's, to the peers without noise.",
    "Strategy.all_gather": "As for Strategy.reduce.",
    "Metric.sync": "As for Strategy.reduce.",
    "Metric._sync_dist": "As for Strategy.reduce.",
    "Strategy.reduce_boolean_decision": "Lightning's own votes must still reach all ranks, but none from a step may.",
    "Strategy.broadcast": "Ranks call the user's step different numbers of times, so it cannot wait for them.",
    "Strategy.barrier": "As for Strategy.broadcast.",
    # The trial on made-up records
    "distributed.is_initialized": "Only one rank may be in it, so Lightning and torchmetrics must not wait for others.",
    # FID and Leakage
    "functional.hardsigmoid": "The attacks differentiate a gradient, which torch's own does not allow.",
    "TrainerState.stage": "Audited images pass the batch hooks as in validation, without training's augmentation.",
    "Trainer._loggers": "What a batch hook logs about audited images must not reach the run's logs.",
}


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Within the block, the attribute of `owner` that `PATCHES` calls `name` is `replacement`."""
    assert name in PATCHES, f"{name} needs a line in PATCHES that says why."
    attribute = name.partition(".")[2]
    had_own, own = attribute in vars(owner), vars(owner).get(attribute)
    setattr(owner, attribute, replacement)
    try:
        yield
    finally:
        if had_own:
            setattr(owner, attribute, own)
        else:
            delattr(owner, attribute)
