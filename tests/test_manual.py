"""The manual: its commands run, in the order of each page, and its links lead somewhere."""

import multiprocessing
import os
import random
import re
import shlex
import shutil
import subprocess
from importlib.metadata import entry_points
from pathlib import Path
from string import Template

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = ("flower-simulation", "fl-app", "fl-deploy")


def commands(page):
    blocks = re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.M | re.S)
    script = "".join(blocks).replace("\\\n", " ")
    lines = Template(script).safe_substitute(dict(re.findall(r"^(\w+)=(.*)", script, re.M)))
    ours = (line.removeprefix("$ ") for line in lines.splitlines())
    return [shlex.split(line, comments=True) for line in ours if line.startswith(PROGRAMS)]


def out_of_reach(command):
    """Whether it takes minutes, or a cluster."""
    return any(
        part in " ".join(command)
        for part in ("benchmarks/", "device-mlp", "presets/", "--backend-config")
    )


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the pages take a reader to have."""
    chance = random.Random(0)
    (tmp_path / "hospitals").mkdir()
    for name in ("hospitals/east", "hospitals/west", "sample", "new"):
        ages = [chance.randint(20, 90) for _ in range(40)]
        rows = [f"P{n:04},{age},{'yes' if age > 55 else 'no'}\n" for n, age in enumerate(ages)]
        (tmp_path / f"{name}.csv").write_text("".join(["patient_id,age,disease\n", *rows]))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def exit_status(command):
    """Run a command in a fork of a process that has torch loaded, and has started no threads."""
    (program,) = entry_points(group="console_scripts", name=command[0])
    script = f"import sys, {program.module} as m; sys.argv = {command!r}; m.{program.attr}()"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["simulation.api"])
    process = context.Process(target=exec, args=(script, {}))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_run_briefly(page, desk):
    """Two rounds, without Ray. A server's commands and long runs only have their options read."""
    for command in commands(page):
        if command[0] == "fl-deploy" or out_of_reach(command):
            command.append("--help")
        elif command[0] == "flower-simulation":
            command += ["--backend", "inline"]
            command += [] if "--app" in command else ["--run-config", "num-server-rounds=2"]
        assert exit_status(command) == 0, shlex.join(command)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_run_as_written(page, desk):
    for command in commands(page):
        if not out_of_reach(command) and (command[0] != "fl-deploy" or command[1] == "local"):
            if "run.toml" in command:
                Path("run.toml").write_text("num-server-rounds = 3")
            assert subprocess.run(command, timeout=600).returncode == 0, shlex.join(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: os.path.relpath(page, ROOT))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
