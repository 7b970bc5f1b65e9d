import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import lightning_wgt

ROOT = Path(__file__).parents[1]
FOLDERS = {"plugin": ".", "callbacks": "callbacks", "models": "models", "configs": "configs"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_every_package_that_the_source_imports_is_declared():
    def plain(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared, imported = set(map(plain, project["dependencies"] + extras)), set()
    for file in (file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported |= {name.partition(".")[0] for name in ([node.module] if type(node) is ast.ImportFrom else names)}
    providers = packages_distributions()
    foreign = imported - sys.stdlib_module_names - {"lightning_wgt"}
    assert "torch" in foreign
    assert {name for name in foreign if not declared & set(map(plain, providers.get(name, [name])))} == set()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_built_from_a_git_url_holds_every_file_and_runs_elsewhere(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *step.split(), cwd=clone)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        f"git+{clone.as_uri()}",
    )
    for folder, place in FOLDERS.items():
        for file in filter(Path.is_file, (clone / folder).rglob("*")):
            assert (site / "lightning_wgt" / place / file.relative_to(clone / folder)).exists(), file
    script = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import lightning_wgt.cli.main as m; "
        "print(m.__file__); sys.exit(m.main())"
    )
    printed = run(
        sys.executable,
        "-c",
        script,
        site,
        *[
            "synthesize",
            "--config",
            "glyphs",
            "--data",
            "embedded:digits",
            "--rounds",
            "1",
            "--images",
            "20",
            "--out",
            "release",
        ],
    )
    assert printed.startswith(str(site))
    assert len(lightning_wgt.Release.load("release")) == 20
