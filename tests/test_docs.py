"""Tests of the examples in the README, the guides and the docstrings.

A page's `python` and `sh` blocks run in order, in a directory that contains `photos/` and `runs/photos`.
Blocks with the language `console` or `py` are not executed.
"""

import doctest
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from visionkit.registry import KINDS, get_registry
from visionkit.search import from_scratch

ROOT = Path(__file__).parents[1]
MULTILINE_SYNTAX = re.compile(r"^\s*((cd|export|for|while|if)\b|\w+=\S*$)|<<", re.MULTILINE)
SHELL_METACHARACTERS = re.compile(r"[|&;<>$*?`~{]")
QUOTED_TEXT_OR_COMMENT = re.compile(r"""'[^']*'|"[^"$`]*"|\s#.*""")


def extract_examples(page):
    blocks = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [block for block in blocks if block.type == "fence" and block.info.strip() in ("python", "sh")]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if extract_examples(page)]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("visionkit/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.fixture(autouse=True)
def _isolate_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for kind in KINDS:
        monkeypatch.setattr(get_registry(kind), "_user_factories", {})
    # The default is 30 epochs for this dataset size. Limit it to the minimum that enables augmentation.
    original_plan_training = from_scratch._plan_adamw_training
    max_epochs = from_scratch._MIN_AUGMENTATION_EPOCHS

    def plan_short_training(builder, epochs, learning_rate):
        return original_plan_training(builder, min(epochs, max_epochs), learning_rate)

    monkeypatch.setattr(from_scratch, "_plan_adamw_training", plan_short_training)


def run_shell_script(script, cli):
    """Run `script`. Simple visionkit commands run in-process, to avoid importing torch for each."""
    script = script.replace("\\\n", " ")
    for command in [script] if MULTILINE_SYNTAX.search(script) else script.splitlines():
        requires_shell = SHELL_METACHARACTERS.search(QUOTED_TEXT_OR_COMMENT.sub("", command))
        if re.fullmatch("visionkit .*", command) and not requires_shell:
            status, _, stderr = cli(*shlex.split(command, comments=True)[1:])
        else:
            bash = shutil.which("bash") or pytest.skip("the example requires bash (Git Bash on Windows)")
            process = subprocess.run([bash, "-e", "-c", command], capture_output=True, text=True)
            status = process.returncode
            stderr = process.stderr
        assert status == 0, f"{command}\n{stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_without_errors(page, photos, trained_run, cli):
    shutil.copytree(photos, "photos")
    shutil.copytree(trained_run, "runs/photos")
    namespace = {"__name__": "__main__"}
    for block in extract_examples(page):
        if block.info.strip() == "sh":
            run_shell_script(block.content, cli)
        else:  # prepend newlines so that traceback line numbers match the page
            exec(compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec"), namespace)


@pytest.mark.parametrize("script", ["visionkit list nothing", "true\nfalse\ntrue", "cd .\nfalse\ntrue"])
def test_run_shell_script_raises_on_failed_command(script, cli):
    with pytest.raises(AssertionError):
        run_shell_script(script, cli)


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_module_doctests_pass(module_name):
    failure_count, example_count = doctest.testmod(importlib.import_module(module_name), verbose=False)
    assert example_count
    assert not failure_count
