"""The manual's examples run, its links lead somewhere, and its reference is the public surface."""

import ast
import inspect
import re
import shlex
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
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()
WALK = ROOT / "docs/getting-started.md"
# As printed, but on this one machine, and with features that need no download.
ON_ONE_MACHINE = {
    "devices=4": "devices=2, accelerator='cpu'",
    "num_nodes=4": "num_nodes=1",
    "FID()": "FID(__import__('torch').nn.AdaptiveAvgPool2d(2))",
    "size=224": "size=16",
    'arms=["nonprivate", "dpsgd"]': 'arms=["dpsgd"], attack_seconds=0.05',
    "Leakage()": "Leakage(seconds=1)",
    "pretrained=True, cache_dir": "pretrained='test_resnet=test_resnet.safetensors', steps=2, cache_dir",
    "Classifier(pretrained=True)": "Classifier('test_resnet', pretrained='test_resnet.safetensors')",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def script_of(page):
    images = bars()
    images.classes = ["benign", "malignant"]
    write_folders("scans", images)
    write_folders("other-scans", images)
    layouts.nih(".")
    weights_of("test_resnet", ".")
    script = "".join(blocks(page, "python"))
    for printed, used in ON_ONE_MACHINE.items():
        script = script.replace(printed, used)
    Path("example.py").write_text(script)
    return script


def execute(rank, script):
    exec(script, {"__name__": "example"})
    return "ran"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p.name not in ("README.md", "several-sites.md")],
    ids=lambda p: p.name,
)
def test_a_page_s_python_runs(page):
    assert on_ranks(1, execute, script_of(page)) == ["ran"]


@pytest.mark.slow
def test_the_readme_s_python_runs():
    script_of(ROOT / "README.md")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(list(Path().rglob("release.json"))) == 1
    # Both processes go on to the baseline, and each must keep a whole ledger of its own.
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
    page = ROOT / "docs/several-sites.md"
    for line in re.findall(r"^lightning-wgt (site (?:init|roster).*)", page.read_text(), re.MULTILINE):
        assert main(re.sub(r"ml\.\S+", f"127.0.0.1:{free_port()}", line).split()) == 0
    first, *others = at_sites(3, as_hospital, script_of(page))
    assert others == [first, first]


@pytest.mark.slow
def test_getting_started_leads_from_scans_to_a_summary(capsys):
    for number in range(80):
        patient, visit = divmod(number, 2)
        label = patient % 2
        layouts.save(Path("scans", ("benign", "malignant")[label], f"P{patient:04}_{visit}.png"), number, [label])
    layouts.save(Path("new-scans/1.png"), 80)
    small = {"size": 16, "model": "test_resnet", "pretrained": weights_of("test_resnet", "."), "devices": 1}
    quick = {"attack_seconds": 0.1, "fid_features": "none", "recipes": {"dpsgd": {"epochs": 1}}}
    (config,) = blocks(WALK, "yaml")
    Path("scans.yaml").write_text(yaml.safe_dump(yaml.safe_load(config) | small | quick))
    for line in "".join(blocks(WALK, "sh")).splitlines():
        # Arms with several processes are slow, and tests/comparison trains them.
        quicker = line.replace("nonprivate,", "").replace("--resume", "--resume --dry-run")
        assert main(shlex.split(quicker)[1:]) == 0, line
    printed = capsys.readouterr().out
    for line in blocks(WALK, "text")[2].splitlines():  # The last digits of the room that is left depend on the plan.
        assert re.sub(r"\d\d\.$", "", line) in printed
    assert re.search(r"The cohort would go from ε = 1 to 1\.4[789], of its cap of 3\.", printed)
    assert "new-scans/1.png" in Path("predictions.csv").read_text()
    assert "<strong>each patient</strong>" in Path("runs/scans/summary.html").read_text()


def test_our_figures_beside_the_published_ones_are_those_of_the_benchmarks():
    ours = re.findall(r"\*\*([\d.]+)\*\*", (ROOT / "docs/published-results.md").read_text())
    assert ours
    assert set(ours) <= set(re.findall(r"\d+\.\d+", (ROOT / "docs/benchmarks.md").read_text()))


def test_every_printed_command_is_valid():
    Path("scans.yaml").write_text(*blocks(WALK, "yaml"))
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:]
        for line in lines
        if re.match("lightning-wgt (?!fit|site|--version|.*--help)", line)
    ]
    assert {arguments.parse(words).command for words in commands} == {
        "compare",
        "synthesize",
        "inspect",
        "audit",
        "budget",
        "predict",
        "export",
        "plan",
        "evaluate",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def signature_of(thing):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return ast.unparse(ast.parse(f"def f{inspect.Signature(parameters)}: ...").body[0].args)


def test_the_reference_holds_every_public_name_with_its_signature():
    """Programs rely on these, so a line of the reference may gain keyword arguments and must lose nothing."""
    documented = {
        name: ast.unparse(ast.parse(f"def f({parameters}): ...").body[0].args)
        for block in blocks(ROOT / "docs/reference.md", "text")
        for name, parameters in re.findall(r"^(\w+)\((.*?)\)$", block, re.MULTILINE | re.DOTALL)
    }
    public = {
        name: getattr(package, name) for package in (lightning_wgt, callbacks, models) for name in package.__all__
    }
    for name, thing in public.items():
        if name == "Release" or (inspect.isclass(thing) and issubclass(thing, Exception)):
            assert f"`{name}`" in REFERENCE
        else:
            assert documented.pop(name) == signature_of(thing)
    assert not documented


def test_the_reference_holds_every_flag():
    (of_sites,) = site.parser()._subparsers._group_actions
    flags = {
        flag
        for command in (arguments.all_parsers()[1] | of_sites.choices).values()
        for flag in command._option_string_actions
    }
    assert set(re.findall(r"`(--[\w.-]+)", REFERENCE)) >= flags - {"-h", "--help"}
