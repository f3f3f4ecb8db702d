"""Kinds are plug-ins: one from another package works like a built-in one, and none can harm another."""

import os
import shutil

import pytest
import torch

import gradsan
import support
from gradsan.kinds import registry
from gradsan.kinds.graph_leak import GraphLeak
from gradsan.kinds.needless_retain import NeedlessRetain
from gradsan.model.finding import KINDS

EXAMPLE = support.TESTS.parent / "examples" / "plug-in"
WRITES = """
    weight = torch.ones(2, requires_grad=True)
    weight.exp().sum().backward()
    weight.data.sub_(weight.grad)
    print("finished")
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a Python that has the example."""
    folder = tmp_path_factory.mktemp("plug-in")
    package, options = shutil.copytree(EXAMPLE, folder / "package"), ["--no-index", "--no-build-isolation"]
    done = support.python("-m", "pip", "install", *options, "--target", "site", package, cwd=folder)
    assert done.returncode == 0, done.stderr
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])}


def test_an_installed_kind_is_run_shown_and_stored(installed, tmp_path):
    path = support.write(tmp_path, WRITES)
    done, report = support.run("--html", "page.html", "main.py", cwd=tmp_path, env=installed)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["origin"]["line"]) == ("hidden-write", support.line_of(path, "sub_"))
    assert "warning[hidden-write]: sub_() writes through .data" in done.stderr
    assert "hidden-write" in (tmp_path / "page.html").read_text("utf-8")
    assert "warning[hidden-write]" in support.cli("report", "report.json", cwd=tmp_path).stderr  # without the package


def test_an_installed_kind_is_explained_and_can_be_ignored(installed, tmp_path):
    support.write(tmp_path, WRITES)
    assert support.cli("explain", "hidden-write", cwd=tmp_path, env=installed).stdout.startswith("hidden-write: a ")
    assert support.run("--ignore", "hidden-write", "main.py", cwd=tmp_path, env=installed)[1]["findings"] == []
    assert "unknown kind" in support.cli("run", "--ignore", "hidden-write", "main.py", cwd=tmp_path).stderr


def test_an_installed_kinds_edit_is_tried_and_written(installed, tmp_path):
    path = support.write(tmp_path, WRITES)
    done = support.cli("fix", "--write", "main.py", cwd=tmp_path, env=installed)
    assert done.returncode == 0, done.stderr
    assert "with torch.no_grad():\n    weight.sub_(weight.grad)\n" in path.read_text()


def test_the_docs_show_the_example_as_it_is():
    page = (support.TESTS.parent / "docs" / "plug-ins.md").read_text("utf-8")
    assert (EXAMPLE / "gradsan_hidden_write.py").read_text("utf-8") in page


@pytest.mark.parametrize("target", ["no_such_module:Kind", "json:JSONDecoder"])
def test_a_kind_that_cannot_be_loaded_is_named_and_the_others_work(target, tmp_path):
    (record := tmp_path / "broken-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[gradsan.kinds]\nbroken = {target}\n")
    support.write(tmp_path, support.CARRIED)
    _, report = support.run("main.py", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    (notice,) = report["notices"]
    assert "checking for broken" in notice and target.partition(":")[0] in notice
    assert [finding["kind"] for finding in report["findings"]] == ["carried-state"]


def test_an_exception_stops_its_detector_alone(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(GraphLeak, "on_backward", lambda *given: calls.append(1) or 1 / 0)
    with gradsan.watch() as watch:
        support.execute(support.write(tmp_path, support.CARRIED))
    assert [finding.kind for finding in watch.findings] == ["carried-state"]
    assert len(calls) == len(watch.notices) == 1 and "checking for graph-leak" in watch.notices[0]


@pytest.mark.parametrize("ignored", [[], ["needless-retain"]])
def test_an_ignored_kind_is_never_started(ignored, monkeypatch):
    started, original = [], NeedlessRetain.__init__
    monkeypatch.setattr(NeedlessRetain, "__init__", lambda self: started.append(original(self)))
    with gradsan.watch(ignore=ignored):
        assert bool(started) != bool(ignored)


@pytest.mark.parametrize(("kept", "modes"), [("needless-retain", 0), ("no-graph", 1)])
def test_nothing_is_traced_unless_a_kind_needs_it(kept, modes):
    with gradsan.watch(ignore=set(KINDS) - {kept}):
        assert torch._C._len_torch_function_stack() == modes


def test_each_built_in_kind_comes_in_by_the_same_door():
    assert [registry.load(kind).kind for kind in KINDS] == list(KINDS)


def test_the_documented_names_are_there_after_a_plain_import(tmp_path):
    code = "import gradsan.kinds; print(gradsan.kinds.editing.wrap.__name__); from gradsan.kinds import *"
    done = support.python("-c", code, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("wrap\n", "")
