"""The places where users run gradsan: IPython, pytest, an old PyTorch, and an install without dependencies."""

import json
import re

import pytest

import forked
import support


def test_ipython_names_the_cell(tmp_path):
    pytest.importorskip("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext gradsan", store_history=True)
        first = "import torch\\nloss = torch.ones(1, requires_grad=True).exp()\\nloss.backward()"
        shell.run_cell(first, store_history=True)
        shell.run_cell("loss.backward()", store_history=True)
    """
    done = support.python(support.write(tmp_path, source, prelude=""), cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert "error[shared-graph]" in done.stdout and "In[2]:2" in done.stdout and "fault of its own" not in done.stderr


SUBTESTS = """
    import unittest
    class TestIt(unittest.TestCase):
        def test_second_subtest(self):
            with self.subTest(0):
                pass
            with self.subTest(1):
                assert (torch.ones(1, requires_grad=True) * 2).grad is None
        def test_healthy(self):
            torch.ones(1, requires_grad=True).exp().backward()
"""


def test_pytest_watches_past_the_first_subtest(tmp_path):
    support.write(tmp_path, SUBTESTS, "test_it.py")
    done = support.python("-m", "pytest", "--gradsan", "-rf", cwd=tmp_path)
    assert re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE) == ["test_second_subtest"]


def test_pytest_with_warnings_as_errors_runs_under_gradsan(tmp_path):
    support.write(tmp_path, SUBTESTS, "test_it.py")
    done = support.cli("run", "-m", "pytest", "-W", "error::pytest.PytestWarning", "-k", "healthy", cwd=tmp_path)
    assert done.returncode == 0 and "1 passed" in done.stdout


WAYS_IN = {
    "run": (["-m", "gradsan", "run", "main.py"], "import torch\nprint('trained')"),
    "watch": (
        ["main.py"],
        "import gradsan\nwith gradsan.watch(nan=True) as watch:\n    print('trained', *watch.findings)",
    ),
    "pytest": (["-m", "pytest", "-s", "--gradsan", "main.py"], "def test_it():\n    print('trained')"),
    "notebook": (["main.py"], "import gradsan\ngradsan.load_ipython_extension(None)\nprint('trained')"),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_on_an_old_torch_it_says_one_line_and_the_program_runs(way, tmp_path):
    (package := tmp_path / "old" / "torch").mkdir(parents=True)
    for name in ("__init__.py", "version.py"):
        (package / name).write_text("__version__ = '2.3.1'")
    arguments, source = WAYS_IN[way]
    support.write(tmp_path, source, prelude="")
    done = support.python(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(package.parent)})
    assert done.returncode == 0 and "trained" in done.stdout
    assert done.stderr == "gradsan: torch 2.3.1 is too old: gradsan needs 2.4 or newer; the program goes on unwatched\n"


def without(folder, *packages):
    """An environment in which these cannot be imported."""
    (folder / "hidden").mkdir()
    (folder / "hidden" / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    return {"PYTHONPATH": str(folder / "hidden")}


def test_without_dependencies_it_still_diagnoses(tmp_path):
    env = without(tmp_path, "rich", "libcst", "psutil", "pygraphviz", "graphviz", "jinja2")
    support.write(tmp_path, support.CARRIED)
    done, report = support.run("--sarif", "out.sarif", "main.py", cwd=tmp_path, env=env)
    assert "error[carried-state]: `state`" in done.stderr and (len(report["findings"]), report["notices"]) == (1, [])
    assert json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"][0]["ruleId"] == "carried-state"
    refused = support.cli("run", "--html", "out.html", "main.py", cwd=tmp_path, env=env)
    assert (refused.returncode, refused.stderr) == (
        2,
        "gradsan: this needs a package that is not installed: pip install jinja2\n",
    )


def test_without_pygraphviz_the_page_says_what_to_install(tmp_path):
    support.write(tmp_path, support.CARRIED)
    support.cli("run", "--html", "out.html", "main.py", cwd=tmp_path, env=without(tmp_path, "pygraphviz"))
    page = (tmp_path / "out.html").read_text("utf-8")
    words = re.sub("<[^>]*>", "", page)
    assert "pip install pygraphviz" in words and "carries the graph" in words


def test_sarif_has_the_events_as_a_flow_and_an_edit_that_mends_the_program(tmp_path):
    path = support.write(
        tmp_path, support.CARRIED.replace("state = cell(x, state)", "状态 = state = cell(x, state)"), "a b.py"
    )
    done = forked.cli(
        "run",
        "--format",
        "concise",
        "--sarif",
        "out.sarif",
        "--json",
        "out.json",
        "--html",
        "out.html",
        "a b.py",
        cwd=tmp_path,
    )
    assert re.search(r"^a b\.py:7:\d+: carried-state: `", done.stderr, re.MULTILINE) and "why" not in done.stderr
    assert "<svg" in (tmp_path / "out.html").read_text("utf-8")
    support.cli("report", "out.json", "--sarif", "again.sarif", cwd=tmp_path)
    assert (tmp_path / "again.sarif").read_text() == (tmp_path / "out.sarif").read_text()
    (result,) = json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"]
    lines = path.read_text("utf-8").splitlines(keepends=True)

    def span(region):
        ends = [(region["startLine"], region["startColumn"]), (region["endLine"], region["endColumn"])]
        return slice(*(len("".join(lines[: line - 1])) + column - 1 for line, column in ends))

    text, place = list("".join(lines)), result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], "".join(text[span(place["region"])])) == ("a%20b.py", "cell(x, state)")
    flow = [one["location"]["message"]["text"] for one in result["codeFlows"][0]["threadFlows"][0]["locations"]]
    assert flow == ["made in step 1", "freed in step 1", "reused in step 2", "failed in step 2"]
    for change in reversed(result["fixes"][0]["artifactChanges"][0]["replacements"]):
        text[span(change["deletedRegion"])] = change["insertedContent"]["text"]
    path.write_text("".join(text), "utf-8")
    assert support.execute(path)[0] is None
