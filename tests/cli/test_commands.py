import json
import subprocess

import pytest
from support import COMMAND, bars, write_folders

from lightning_wgt import Release
from lightning_wgt.cli import arguments
from lightning_wgt.cli.main import main
from lightning_wgt.comparison.recipes import recipes_for


@pytest.fixture
def scans(tmp_path):
    return write_folders(tmp_path / "scans", bars())


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.slow
def test_synthesize_writes_a_release_and_nothing_private(scans, tmp_path, capsys):
    assert (
        main(f"synthesize --data {scans} --epsilon 2 --delta 1e-6 --size 8 --images 30 --out ../out/release".split())
        == 0
    )
    release = Release.load(tmp_path / "out/release")
    assert (release.epsilon, release.delta, len(release), release.image_shape) == (2, 1e-6, 30, (1, 8, 8))
    assert sorted(entry.name for entry in (tmp_path / "out").iterdir()) == ["release", "release.private-review"]
    assert release.statement in capsys.readouterr().out


@pytest.mark.parametrize("command", ["synthesize", "compare"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data missing", "'missing' does not exist"),
        ("--data {empty}", "No images"),
        ("--data {single}", "at least two"),
        ("--epsilon 0", "epsilon must be"),
        ("--epsilon -1", "epsilon must be"),
        ("--epsilon much", "invalid float"),
        ("--delta 1", "delta must lie"),
        ("--out {used}", "already holds a release"),
        ("--out {scans}/class0/0000.png", "0000.png"),
        ("--out {scans}/runs/first", "lies among the images"),
        ("--generator magic", "--generator must be"),
        ("--config nothing.yaml", "is not a file"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(scans, tmp_path, capsys, command, flags, words):
    folders = {
        "scans": scans,
        "empty": tmp_path / "cwd",
        "single": write_folders(tmp_path / "single", bars((9,))),
        "used": tmp_path / "used",
    }
    (tmp_path / "used").mkdir()
    (tmp_path / "used/release.json").write_text("{}")
    before = contents(tmp_path)
    extra = "--fid-features none" if command == "compare" else ""
    assert (
        main(f"{command} --data {scans} --epsilon 1 --out {tmp_path}/out {extra} {flags.format(**folders)}".split())
        == 2
    )
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--arms wgt,magic", "no arm called 'magic'"),
        ("--devices 0", "--devices"),
        ("--model resnet", "no model called"),
        ('--recipes {"wgt":{"speed":1}}', "A recipe sets"),
    ],
)
def test_bad_options_of_compare(scans, tmp_path, capsys, flags, words):
    assert main(f"compare --data {scans} --epsilon 1 --out {tmp_path}/out {flags}".split()) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_output_folder_may_lie_beside_the_splits(tmp_path):
    write_folders(tmp_path / "scans/train", bars())
    assert main(f"synthesize --data {tmp_path}/scans --epsilon 1 --images 4 --out {tmp_path}/scans/out".split()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["out", "out/release"])
def test_compare_does_not_resume_on_a_release_that_it_did_not_make(scans, tmp_path, capsys, folder):
    assert main(f"synthesize --data {scans} --epsilon 5 --images 4 --out {folder}".split()) == 0
    before = contents(tmp_path)
    assert main(f"compare --data {scans} --epsilon 1 --arms dpsgd --out out --resume".split()) == 2
    assert "--resume" not in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_mistake_that_spent_nothing_leaves_the_folder_of_a_comparison_free(scans, capsys):
    command = f"compare --data {scans} --epsilon 1 --arms pe_wgt --fid-features none --out out --generator"
    for source in ("typo", "another-typo"):
        assert main([*command.split(), f"pool:{source}"]) == 2
        assert f"'{source}' does not exist" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_holds_flags_and_flags_override_it(scans, tmp_path, encoding):
    (tmp_path / "run.yaml").write_text(
        f"Data: {scans}\r\nepsilon: 9\r\ndelta: 1e-7\r\nintensity_range: [0, 255]\r\nimages: 6\r\n", encoding
    )
    assert main(f"synthesize --config {tmp_path}/run.yaml --epsilon 3 --out {tmp_path}/out".split()) == 0
    facts = json.loads((tmp_path / "out/release.json").read_text())
    assert (facts["epsilon"], facts["delta"]) == (3, 1e-7)


def test_a_config_s_values_are_read_as_typed(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "data: 2024_01\nout: 2024-13-01\nclasses: [no, yes]\nsize: 064\nepsilon: 1, 3\nintensity-range: (-160, 240)\n"
        "resume: Yes\nrecipes: {dpsgd: {lr: 1e-3, epochs: 7}}\n"
    )
    options = arguments.parse(["compare", "--config", str(tmp_path / "run.yaml")])
    assert (options.data, options.out.name, options.classes, options.size) == (
        "2024_01",
        "2024-13-01",
        ["no", "yes"],
        [64],
    )
    assert (options.epsilon, options.intensity_range, options.resume) == ([1, 3], [-160, 240], True)
    recipe = recipes_for(["dpsgd"], options.recipes)["dpsgd"]
    assert (recipe.lr, recipe.epochs) == (0.001, 7)


def test_a_setting_given_twice_is_refused(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("epsilon: 1\nEpsilon: 10\n")
    assert main(f"synthesize --config {tmp_path}/run.yaml".split()) == 2
    assert "epsilon is set twice" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["wgt", "pe_wgt", "dpsgd", "dpsgd_wgt"])
def test_every_ready_fit_config_is_valid(name, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["fit", "--config", name, "--print_config"])
    assert ended.value.code == 0
    assert "lightning_wgt.models.Classifier" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--data.source=missing", "does not exist"),
        ("--data.batch_size=0", "batch_size"),
        ("--trainer.colour=red", "colour"),
    ],
)
def test_fit_reports_a_mistake_in_one_line(flag, words, capsys):
    assert main(["fit", "--config", "dpsgd", flag]) == 2
    assert words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_fit_runs_wgt_with_options_on_two_processes(scans, tmp_path):
    (tmp_path / "more.yaml").write_text(
        """
        trainer:
          max_epochs: 2
          strategy:
            class_path: lightning_wgt.WGTStrategy
            init_args:
              topology: [[0, 1], [1, 0]]
              timeout: "0:05:00"
              decay: {class_path: lightning_wgt.PowerDecay, init_args: {exponent: 1.0}}
          callbacks: [{class_path: lightning_wgt.callbacks.Leakage, init_args: {seconds: 1}}]
        """
    )
    command = [
        COMMAND,
        "fit",
        "--config",
        "pe_wgt",
        "--config",
        tmp_path / "more.yaml",
        f"--data.source={scans}",
        "--data.batch_size=8",
        "--data.method={images: 64}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(list(tmp_path.rglob("*.ckpt"))) == len(list(tmp_path.rglob("release.json"))) == 1
