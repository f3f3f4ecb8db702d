"""The examples in the docs run, and print what is shown under them."""

import re
import shlex
import shutil

import pytest

import forked
import support
from gradsan.launch import config

ROOT = support.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python(page, tmp_path):
    source = "\n".join(blocks(page, "python"))
    arguments = ["-m", "pytest", "--gradsan"] if "def test_" in source else []
    done = forked.python(*arguments, support.write(tmp_path, source, "test_page.py", prelude=""), cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pages_with("console")
def test_commands(page, tmp_path):
    shutil.copy(ROOT / "examples" / "forecast.py", tmp_path / "train.py")
    for name in ("deep.py", "accumulate.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    for example in "".join(blocks(page, "console")).split("$ gradsan ")[1:]:
        command, *shown = example.splitlines()
        done = forked.cli(*shlex.split(command, comments=True), cwd=tmp_path)
        fails = command.startswith("run ")  # the status is the program's, and the example fails on purpose
        differs = any(line.startswith("different: ") for line in shown)
        assert done.returncode == (fails or differs), done.stderr
        assert not fails or (": carried-state: " if "concise" in command else "error[carried-state]") in done.stderr
        assert set(shown) <= set((done.stdout + done.stderr).splitlines()), command


def test_settings(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks(ROOT / "docs" / "command-line.md", "toml")[0])
    assert config.load(tmp_path) != config.Config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
