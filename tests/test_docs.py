"""The manual's commands run, and its tables and links match the product."""

import re
import shlex
from pathlib import Path

import pytest

from robvib.cli.commands import robvib as commands
from robvib.records.flags import EXPLANATIONS
from robvib.utils.registry import DEFENSES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "leaderboards/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_run_and_links_resolve(page, run, monkeypatch, tmp_path_factory):
    # As for a reader, a model that one page has trained is there for the next.
    monkeypatch.setenv("ROBVIB_CACHE", str(tmp_path_factory.getbasetemp() / "readers-cache"))
    monkeypatch.syspath_prepend(Path.cwd())
    text = page.read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if file_comment := re.match(r"# (\w+\.py)\n", block):
            Path(file_comment[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        for line in re.findall(r"^(?:scripts/)?robvib (.*)", block, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            if language == "sh":
                code, _, err = run(name, *arguments)
                assert code == 0, err
            else:
                commands.commands[name].make_context(name, arguments)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_every_flag_and_defense_is_documented():
    assert all(f"`{flag}`" in (ROOT / "docs/results.md").read_text() for flag in EXPLANATIONS)
    assert all(f"`{name}`" in (ROOT / "docs/defenses.md").read_text() for name in DEFENSES.built_in)


@pytest.mark.parametrize("name", commands.commands)
def test_each_help_text_ends_in_examples_that_parse(name, run):
    lines = re.findall(rf"^ +robvib {name}\b(.*)", run(name, "--help")[1], re.MULTILINE)
    assert lines
    for line in lines:
        commands.commands[name].make_context(name, shlex.split(line))
