import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from support import bars, write_folders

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


def files_in(package):
    files = (file for file in package.rglob("*") if file.is_file())
    return {file.relative_to(package): file.read_bytes() for file in files}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_and_a_git_url_install_every_file_and_a_comparison_runs_from_them(tmp_path):
    clone, from_wheel, from_git = tmp_path / "clone", tmp_path / "from-wheel", tmp_path / "from-git"
    sources = {}
    for folder, place in FOLDERS.items():
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
        sources |= {place / file: content for file, content in files_in(clone / folder).items()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *step.split(), cwd=clone)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    run(*pip, "install", *offline, "--no-compile", "--target", from_git, f"git+{clone.as_uri()}")
    run(*pip, "wheel", *offline, "--wheel-dir", "dist", clone)
    run(*pip, "install", *offline, "--no-compile", "--target", from_wheel, *Path("dist").glob("*.whl"))
    shutil.rmtree(clone)
    # Both hold the same files, so one comparison speaks for both.
    assert files_in(from_wheel / "lightning_wgt") == files_in(from_git / "lightning_wgt") == sources

    def installed(site, *words):
        """The first entry of the path comes before the checkout, which this environment may have installed."""
        return run(sys.executable, *words, env=os.environ | {"PYTHONPATH": str(site)})

    for site in (from_wheel, from_git):
        assert installed(site, "-c", "import lightning_wgt; print(lightning_wgt.__file__)").startswith(str(site))
    assert installed(from_git, from_git / "bin/lightning-wgt", "--version").strip() == version("lightning-wgt")
    write_folders("scans", bars())
    flags = "--config demo --data scans --arms dpsgd --attack-seconds 0.05 --fid-features none --out out"
    recipes = ("--recipes", '{"dpsgd": {"epochs": 1}}')
    installed(from_wheel, from_wheel / "bin/lightning-wgt", "compare", *flags.split(), *recipes)
    assert "dpsgd" in Path("out/report.html").read_text()
    assert "ε" in Path("out/summary.html").read_text()
