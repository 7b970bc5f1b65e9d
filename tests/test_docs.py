"""The manual's examples run, its links lead somewhere, and its reference is the public surface."""

import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import layouts
import pytest
import yaml
from support import at_sites, bars, flat, free_port, on_ranks, weights_of, write_folders

import lightning_wgt
from lightning_wgt import callbacks, models
from lightning_wgt.cli import arguments, site
from lightning_wgt.cli.main import main
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.ledger import Ledger

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README, REFERENCE, WALK = ROOT / "README.md", DOCS / "reference.md", DOCS / "getting-started.md"
MANUAL = sorted(set(DOCS.glob("*.md")) - {REFERENCE})
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
WITH_OWN_TESTS = {WALK, DOCS / "evaluating.md", DOCS / "several-sites.md"}
# As printed, but short, on this one machine, and with networks that need no download.
SHORTENED = {
    "devices=4": "devices=2, accelerator='cpu'",
    "num_nodes=4": "num_nodes=1",
    "max_steps=100": "max_steps=4",
    "max_epochs=10": "max_epochs=2",
    "max_epochs=20": "max_epochs=2",
    "FID()": "FID(__import__('torch').nn.AdaptiveAvgPool2d(2))",
    "size=224": "size=16",
    'arms=["nonprivate", "dpsgd"]': 'arms=["dpsgd"], attack_seconds=0.05',
    "Leakage()": "Leakage(seconds=0.2)",
    "Classifier(pretrained=True)": "Classifier('test_resnet', pretrained='test_resnet.safetensors')",
    "--devices 2": """--arms dpsgd --attack-seconds 0.05 --fid-features none --recipes '{"dpsgd": {"epochs": 1}}'""",
    "sensor_fusion.py": "sensor_fusion.py --steps 5",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def opening_example(page):
    """The text before it, its language and its code."""
    return re.match(r"(.*?)```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL).groups()


def shortened(code):
    for printed, used in SHORTENED.items():
        code = code.replace(printed, used)
    return code


def write_what_the_examples_read():
    images = bars()
    images.classes = ["benign", "malignant"]
    write_folders("scans", images)
    layouts.nih(".")
    layouts.ham10000(".")
    weights_of("test_resnet", ".")


def execute(rank, script):
    exec(shortened(script), {"__name__": "example"})
    return "ran"


def run_commands(code):
    for line in code.splitlines():
        program, *words = shlex.split(shortened(line))
        if program == "python":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", words)
                runpy.run_path(str(ROOT / words[0]), run_name="__main__")
        else:
            assert (program, main(words)) == ("lightning-wgt", 0), line


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_a_page_opens_with_its_task_and_an_example(page):
    """The tests below run that example, so it must be Python or this package's commands."""
    before, language, code = opening_example(page)
    assert re.match(r"# .+\n\n\w", before)
    assert len(re.sub(r"(?s)```.*?```", "", before).split()) < 160
    assert language == "python" or all(re.match("lightning-wgt |python benchmarks/", own) for own in code.splitlines())
    assert page == README or f"(docs/{page.name})" in README.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(set(MANUAL) - WITH_OWN_TESTS), ids=lambda page: page.name)
def test_a_page_s_opening_example_and_all_its_python_run(page):
    write_what_the_examples_read()
    if page.name == "formats.md":
        shutil.copytree(ROOT / "tests/formats/version3/evolution/from_a_pool", "release")
    _, language, code = opening_example(page)
    if language == "sh":
        run_commands(code)
    if script := "".join(blocks(page, "python")):
        assert on_ranks(1, execute, script) == ["ran"]


@pytest.mark.slow
def test_the_readme_publishes_a_user_s_module():
    write_what_the_examples_read()
    Path("mine.py").write_text(opening_example(DOCS / "own-module.md")[2].partition("results =")[0])
    assert on_ranks(1, execute, f"import sys; sys.path.insert(0, '.')\n{opening_example(README)[2]}") == ["ran"]
    assert Path("model/model.onnx").is_file()


@pytest.mark.slow
def test_the_readme_trains_on_one_release_in_several_processes():
    write_what_the_examples_read()
    # Lightning starts the script again for each further process, so all of them go on to what follows the fit.
    baseline = """
from lightning_wgt.callbacks import DPSGD
L.Trainer(max_epochs=2, callbacks=[DPSGD(epsilon=1.0)]).fit(Classifier(), lw.ImageDataModule("scans/"))
"""
    Path("example.py").write_text(shortened(blocks(README, "python")[1]) + baseline)
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(list(Path().rglob("release.json"))) == 1
    # Each must keep a whole ledger of its own.
    spent = [Ledger.copy_of(file).spent for file in Path().glob("privacy_ledgers/*.jsonl")]
    assert spent == pytest.approx([1, 1], abs=0.02)


def as_hospital(rank, script):
    sys.argv = ["train.py", f"../{('north', 'south', 'island')[rank]}"]
    assert main(["site", "check", "--roster", "../roster.json", "--identity", sys.argv[1], "--wait", "60"]) == 0
    for name in ("roster.json", "scans", "test_resnet.safetensors"):
        Path(name).symlink_to(Path("..", name))
    execute(rank, script)
    return flat(Classifier.load_from_checkpoint("model.ckpt")).tolist()


@pytest.mark.slow
def test_three_hospitals_get_from_nothing_to_one_model():
    write_what_the_examples_read()
    page = DOCS / "several-sites.md"
    for line in re.findall(r"^lightning-wgt site (?:init|roster).*", page.read_text(), re.MULTILINE):
        run_commands(re.sub(r"ml\.\S+", f"127.0.0.1:{free_port()}", line))
    first, *others = at_sites(3, as_hospital, *blocks(page, "python"))
    assert others == [first, first]


@pytest.mark.slow
def test_getting_started_leads_from_scans_to_a_summary_and_its_model_is_evaluated(capsys):
    for number in range(80):
        patient, visit = divmod(number, 2)
        label = patient % 2
        layouts.save(Path("scans", ("benign", "malignant")[label], f"P{patient:04}_{visit}.png"), number, [label])
    layouts.save(Path("new-scans/1.png"), 80)
    small = {"size": 16, "model": "test_resnet", "pretrained": weights_of("test_resnet", "."), "devices": 1}
    quick = {"attack_seconds": 0.1, "fid_features": "none", "recipes": {"dpsgd": {"epochs": 1}}}
    (config,) = blocks(WALK, "yaml")
    Path("scans.yaml").write_text(yaml.safe_dump(yaml.safe_load(config) | small | quick))
    for line in re.findall(r"^lightning-wgt .*", "".join(blocks(WALK, "sh")), re.MULTILINE):
        # Arms with several processes are slow, and tests/comparison trains them.
        run_commands(line.replace("nonprivate,", "").replace("--resume", "--resume --dry-run"))
    printed = capsys.readouterr().out
    for line in blocks(WALK, "text")[0].splitlines():  # The last digits of the room that is left depend on the plan.
        assert re.sub(r"\d\d\.$", "", line) in printed
    assert re.search(r"The cohort would go from ε = 1 to 1\.4[789], of its cap of 3\.", printed)
    assert "new-scans/1.png" in Path("predictions.csv").read_text()
    assert "<strong>each patient</strong>" in Path("runs/scans/summary.html").read_text()

    rows = [
        [layouts.save(Path(f"other/{number}.png"), 100 + number, [label]), ("benign", "malignant")[label], sex]
        for number, (label, sex) in enumerate([(0, "F"), (0, "M"), (1, "F"), (1, "M")] * 3)
    ]
    layouts.write_rows(Path("other-hospital.csv"), "path,label,sex", rows)
    run_commands(opening_example(DOCS / "evaluating.md")[2])
    assert Path("evaluation/report.html").is_file()


def test_every_printed_command_is_valid():
    Path("scans.yaml").write_text(*blocks(WALK, "yaml"))
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lightning-wgt ")]
    for words in commands:
        assert site.parser().parse_args(words[1:]) if words[0] == "site" else arguments.parse(words)
    assert {words[0] for words in commands} == arguments.all_parsers()[1].keys() - {"fit", "cache", "audit"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_benchmarks_name_every_script_and_hold_the_readme_s_figures():
    benchmarks = (DOCS / "benchmarks.md").read_text()
    assert [script.name for script in ROOT.glob("benchmarks/*.py") if script.name not in benchmarks] == []
    headlines = re.findall(r"\d\d\.\d", README.read_text().partition("## Results")[2].partition("\n## ")[0])
    assert headlines
    assert set(headlines) <= set(re.findall(r"\d+\.\d+", benchmarks))


def test_the_reference_is_what_its_script_writes():
    """The script also refuses an argument that a docstring's list leaves out, and a flag without help."""
    written = runpy.run_path(str(DOCS / "make_reference.py"))["reference"]()
    assert REFERENCE.read_text() == written, "Run `make reference`."


def section_of(heading):
    return REFERENCE.read_text().partition(f"\n### {heading}\n")[2].partition("\n### ")[0]


@pytest.mark.parametrize("package", [lightning_wgt, callbacks, models], ids=lambda package: package.__name__)
def test_the_reference_gives_and_explains_every_argument_of_every_public_name(package):
    for name in package.__all__:
        thing, section = getattr(package, name), section_of(name)
        assert section, name
        if name == "Release" or (inspect.isclass(thing) and issubclass(thing, Exception)):
            continue
        _, signature, text = section.split("```", 2)
        for parameter in inspect.signature(thing).parameters.values():
            assert str(parameter.replace(annotation=parameter.empty)) in signature, (name, parameter)
            assert re.search(rf"\b{parameter.name}\b", text), (name, parameter)


def test_the_reference_holds_every_flag_of_every_command():
    (of_sites,) = site.parser()._subparsers._group_actions
    for parser in (arguments.all_parsers()[1] | of_sites.choices).values():
        section = section_of(parser.prog)
        section += "".join(section_of(f"Flags for {title}") for title in re.findall(r"All \[flags for (.*?)]", section))
        assert set(re.findall(r"`(--[\w.-]+)", section)) >= parser._option_string_actions.keys() - {"-h", "--help"}
