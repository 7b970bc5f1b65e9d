"""What the reference and `--help` say after a command's flags. The `--help` of `fit` is LightningCLI's own."""

import argparse
import textwrap


class Paragraphs(argparse.HelpFormatter):
    """argparse would run all paragraphs together."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
        return "\n\n".join(textwrap.indent(textwrap.fill(p, width, break_on_hyphens=False), indent) for p in paragraphs)


DETAILS = {
    "compare": """
        Your own classes take their arguments as in LightningCLI: as flags such as `--model.lr 0.01`,
        `--datamodule.folder scans` and `--trainer.max_epochs 2`, or in the sections `model`, `data` and `trainer` of a
        config. A config's keys may have any letter case, and `-` or `_`. Flags override them, and its paths start at
        the working folder. The ready config is called `demo`.

        A recipe sets some of `epochs`, `batch_size` (over all ranks), `optimizer`, `lr`, `label_smoothing`,
        `max_grad_norm`, `averaged_share` (of the steps, for a moving average of the weights), `balance`, `calibrate`
        and, for a pretrained model, `tune`. By default an arm uses Adam with a cosine schedule, for 4 epochs in batches
        of 128. DP-SGD takes 12 epochs in batches of 4√n, where n is the noisy count. Small data gets more epochs. With
        `--pretrained`, the head takes about 100 steps of SGD with momentum, at a rate that follows from ε and n. The
        arm `opacus` follows the recipe of `dpsgd` unless it has its own.

        With a named model, BatchNorm becomes GroupNorm unless it is pretrained. Under `--pretrained`, a named `--model`
        or a file of weights makes the release with that one network, and an `--embedder` makes it without any.
    """,
    "synthesize": """
        The command keeps its private cache in `OUT.private-work` until it succeeds, so repeat it after an interruption.
        It then searches the release for copies of the private images, and writes the summary to sign into
        `OUT.private-review`. The source's test images, or else its val images, show how close an image comes by chance.
        The ready config is called `glyphs`.
    """,
    "export": """
        `labels.csv` has each file's path, label and family, and a probability for each class. Multi-label images lie
        directly in `train/` and `val/`, and `labels.csv` then also has their split and a column `has NAME` for each
        finding. A family of near copies stays on one side, so `val/` can be larger than you asked for, or lack a class.
    """,
    "predict": """
        Every file below a folder is read, at the size, channels and intensity range of the training. Files that come
        out flat or clipped under that range are refused, so give their own with `--intensity-range`. A series is named
        by DICOM's SeriesInstanceUID, or else by its folder. For several findings, `--combine max` takes the highest
        probability of each.
    """,
    "evaluate": """
        A table of predictions may lack the labels or the probabilities. Its paths may all begin with another folder, or
        be only the files' names. A column under `--by` may have up to 50 values, and one with more than 12 different
        numbers is cut at its quartiles.

        The calibration error is the mean gap between a probability and how often it comes true, in ten bins. Distances
        between outlines are in millimetres for volumes that state their spacing, and otherwise in pixels. A structure
        that only one of two masks has gets a Dice of 0 and the image's diagonal as its distance, and one that neither
        has is left out.
    """,
    "plan": """
        `--like` trains once without privacy and three times with it, on at most 3,000 images. If that is fewer than you
        have, it raises the budget so that the noise is as strong beside the signal as it will be for you.

        `--json` prints your numbers and these fields, with losses as fractions. `accuracy_lost` is the range that is
        shown, which from 1,000 patients on is at most 10 points wide, and `accuracy_lost_in_9_of_10` is the wider one.
        Several sites add `accuracy_lost_without_pooling`. `near_chance` says whether the high end is at least half of
        what a model with 90% has above chance. `is_within_the_measurements` is false for more classes or less signal
        than were measured. `patients_needed` and `epsilon_needed` reach `max_loss`, or are null. `method` is the arm to
        use, and `minutes` a range for the time. With `--like`, `rehearsal` has `without_privacy`, `with_privacy` and
        `accuracy_lost`.
    """,
    "cache": """
        Every call, and every read of files, deletes the copies whose source is gone or that were not used for 30 days.
        A copy that a running job uses always stays.
    """,
    "inspect": """
        It takes the config of another command too, and uses only its budget and the settings that say how to read. All
        that it prints and writes is private.
    """,
    "audit": """
        Each of 4,096 canaries is put in or left out by a coin, for DP-SGD and for each kind of vote. The share of coins
        that can be guessed gives a lower bound on ε. The command exits with 1 if a bound passes the claim. Such bounds
        are loose, so a claim above about 2 is refused as untestable.
    """,
    "fit": """
        It trains one arm and writes no report, as in
        `lightning-wgt fit --config pe_wgt --data.source scans/ --data.epsilon 1`. The ready configs are `wgt`,
        `pe_wgt`, `dpsgd` and `dpsgd_wgt`, and the private ones have ε = 4. The flags are those of LightningCLI, and
        `--print_config` prints a config for editing.
    """,
}
