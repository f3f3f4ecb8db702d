"""Whatever goes wrong, the user's run and the findings so far survive."""

import functools
import importlib
import inspect
import json
import os
import pkgutil
import signal
import sys

import pytest

import forked
import gradsan
import support
from gradsan.report import storage

EARLY = "x = torch.ones(1, requires_grad=True) * 2\nx.grad\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("os._exit(7)", 7),
        ("torch.empty(2**60, dtype=torch.uint8)", 1),
        ("while not os.path.exists('report.json'): pass\nos.kill(os.getppid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
    ids=["SIGKILL", "SIGTERM", "os._exit", "out of memory", "supervisor killed"],
)
def test_findings_survive(ending, status, tmp_path):
    support.write(tmp_path, f"import os, signal\n{EARLY}{ending}")
    done, report = support.run("main.py", cwd=tmp_path)
    assert (done.returncode, [finding["kind"] for finding in report["findings"]]) == (status, ["non-leaf-grad"])


def test_on_a_full_disk_the_finding_is_printed_and_the_old_report_stays_whole(tmp_path):
    resource = pytest.importorskip("resource")
    support.write(tmp_path, EARLY + "print('finished')")
    (tmp_path / "report.json").write_text('{"old": true}')
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (200, 200))
    done, report = support.run("main.py", cwd=tmp_path, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert "warning[non-leaf-grad]" in done.stderr and report == {"old": True}
    assert "cannot write report.json" in done.stderr and sorted(os.listdir(tmp_path)) == ["main.py", "report.json"]


BUSY = """
    layer, kept = nn.Linear(2, 2), []
    layer.hidden = [nn.Linear(2, 2)]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    once, stack = layer.weight.clone(), nn.Sequential(*[nn.Tanh()] * 12)
    pile = [layer(x) for x in torch.ones({pile}, 2)]
    for step in range({steps}):
        loss = (layer.hidden[0](stack(layer(torch.randn(2)))).tanh() + (step < 15) * once.detach()).sum()
        torch.autograd.grad(loss, layer.bias, retain_graph=True) if step < 15 else None
        loss.backward()
        optimizer.step()
        kept += [loss] * (step > 70)
    try:
        loss.backward()
    except RuntimeError as error:
        print(str(error)[:30], loss.grad)
    print(layer.weight.tolist())
"""
SIZES = [{"pile": 1, "steps": 4}, {"pile": 99, "steps": 130}]
"""To save time, each callback fails in the first of these runs that calls it."""


def callbacks():
    """Every method of the classes that observe and detect."""
    packages = [importlib.import_module(f"gradsan.{name}") for name in ("observe", "kinds")]
    modules = [found.name for one in packages for found in pkgutil.walk_packages(one.__path__, f"{one.__name__}.")]
    modules += [f"gradsan.session.{name}" for name in ("session", "context")]
    for module in map(importlib.import_module, modules):
        for owner in (value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__):
            for name, method in vars(owner).items() if inspect.isclass(owner) else ():
                if inspect.isfunction(method) and not name.startswith("__"):
                    yield owner, name


def failing_inside(method):
    """The function's own first line raises, inside whatever guards it."""
    code = inspect.unwrap(method).__code__
    hits = []

    def trace(frame, event, argument):
        if frame.f_code is code:
            hits.append(event)
            raise ZeroDivisionError

    return trace, hits


GUARDS = {
    "Recorder": "_installers backward_begins backward_ends settle start stop",
    "WeightRecorder": "optimizer_built optimizer_stepped parameter_made step_begins",
    "Tracer": "before after begin_anew _zero_grad_begins",
    "_Pass": "ran",
    "GradReads": "_heard",
    "_Listener": "match",
    "Optimizers": "_forget",  # a finalizer, which Python itself guards
}


def called_in(path, nan):
    codes = set()
    previous = sys.gettrace()
    with gradsan.watch(nan=nan):
        sys.settrace(lambda frame, event, argument: codes.add(frame.f_code))
        support.execute(path)
        sys.settrace(previous)
    return {(owner, name) for owner, name in callbacks() if inspect.unwrap(vars(owner)[name]).__code__ in codes}


def failing_run(path, method, nan):
    """Gives the program's outcome, gradsan's notices, and how often the method failed."""
    trace, hits = failing_inside(method)
    previous = sys.gettrace()
    support.freeze_heap()
    with gradsan.watch(nan=nan) as watch:
        sys.settrace(trace)
        outcome = support.execute(path)
        sys.settrace(previous)
    return outcome, watch.notices, len(hits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nan", [False, True])
def test_a_fault_in_any_callback_leaves_the_result_as_it_is(nan, tmp_path, monkeypatch):
    monkeypatch.delenv("GRADSAN_DEBUG")
    paths = [support.write(tmp_path, BUSY.format(**size), f"busy_{size['steps']}.py") for size in SIZES]
    tried = called_in(paths[-1], nan=False) if nan else set()
    reached, wrong = 0, []
    for path in paths:
        expected = support.execute(path)
        for owner, name in sorted(called_in(path, nan) - tried, key=str):
            if name in GUARDS.get(owner.__name__, "").split():
                continue
            outcome, notices, hits = failing_run(path, vars(owner)[name], nan)
            if (outcome, len(notices)) != (expected, hits):
                wrong.append((owner.__name__, name, outcome[0], notices))
            if hits:
                tried.add((owner, name))
            reached += hits
    assert wrong == []
    assert reached >= (3 if nan else 100)


@pytest.mark.parametrize(
    "name", ["_engine_run_backward", "_C._dynamo.eval_frame.set_code_exec_strategy", "_C._current_autograd_node"]
)
def test_a_private_name_that_is_gone_is_said_and_the_run_goes_on(name, tmp_path):
    name = f"autograd.graph.{name}" if "." not in name else name
    source = f"""
        import gradsan.session.api, torch._dynamo
        from torch.utils.checkpoint import checkpoint
        loss = checkpoint(torch.exp, torch.ones(1, requires_grad=True), use_reentrant=True)
        del torch.{name}
        with gradsan.watch():
            loss.backward()
        print("finished")
    """
    done = forked.python(support.write(tmp_path, source), cwd=tmp_path)
    assert done.stdout == "finished\n" and name.rpartition(".")[2] in done.stderr


@pytest.mark.parametrize(
    "context",
    [
        "torch.autograd.detect_anomaly()",
        "torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0])",
        "torch.profiler.profile(with_stack=True)",
    ],
)
def test_beside_pytorchs_own_tools(context, watched):
    outcome = watched(f"with {context}:{support.CARRIED}")
    assert [(finding.kind, finding.names[0]) for finding in outcome.findings] == [("carried-state", "state")]


def test_under_coverage(tmp_path):
    support.write(tmp_path, support.CARRIED)
    _, report = support.run("-m", "coverage", "run", "--include=main.py", "main.py", cwd=tmp_path)
    assert report["findings"][0]["names"][0] == "state"
    assert "100%" in support.python("-m", "coverage", "report", cwd=tmp_path).stdout


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "coding line": lambda text: (
        "# coding: latin-1\n" + text.replace("state = cell(x,", "é = 1; state = cell(x,")
    ).encode("latin-1"),
    "non-ASCII names": lambda text: text.replace("cell", "单元").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_source_changes_nothing(form, tmp_path):
    (folder := tmp_path / "my projects é").mkdir()
    path = support.write(folder, support.CARRIED)
    path.write_bytes(FORMS[form](path.read_text()))
    (finding,) = support.watched(path).findings
    made = finding.events[0]
    assert (finding.kind, finding.names[0], bool(finding.fixes[0].patches)) == ("carried-state", "state", True)
    assert made.source[slice(*made.underline)].endswith("(x, state)") and made.source[made.underline[0] - 2] == "="


@pytest.mark.parametrize("change", ["os.remove(__file__)", "open(__file__, 'w').write('wrong = 1\\n' * 20)"])
def test_missing_or_edited_source_gives_no_wrong_excerpt(change, tmp_path):
    support.write(tmp_path, support.CARRIED, prelude=f"{support.PRELUDE}import os\n{change}\n")
    (finding,) = forked.run("main.py", cwd=tmp_path)[1]["findings"]
    assert (finding["kind"], finding["names"][0], finding["origin"]["line"]) == ("carried-state", "state", 9)
    assert all(event["source"] in support.CARRIED for event in finding["events"])


FIXTURE = support.TESTS / "reports" / "schema-1.json"


def test_a_schema_1_report_opens_whole(tmp_path):
    """The fixture is never made anew: every later version must keep all that it holds."""

    def is_kept(old, new):
        if isinstance(old, dict):
            return all(key in new and is_kept(value, new[key]) for key, value in old.items() if key != "schema")
        if isinstance(old, list):
            return len(old) == len(new) and all(map(is_kept, old, new))
        return old == new

    assert is_kept(json.loads(FIXTURE.read_text()), json.loads(storage.to_json(storage.load_report(FIXTURE))))
    done = support.cli("report", FIXTURE, "--html", "page.html", cwd=tmp_path)
    assert "error[carried-state]" in done.stderr and "<svg" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: FIXTURE.read_text()[:500], "not complete JSON"),
        (lambda: '{"name": "package"}', "not a gradsan report"),
        (lambda: " " * (storage.LARGEST_REPORT + 1), "larger than any"),
        (lambda: '{"schema": 2, "findings": []}', "upgrade gradsan"),
        (lambda: '{"schema": 1, "findings": [{"kind": 3}]}', "findings[0].kind has the wrong type"),
    ],
)
def test_a_bad_report_gets_one_line(content, cause, tmp_path):
    (tmp_path / "bad.json").write_text(content())
    done = support.cli("report", "bad.json", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr


@pytest.mark.parametrize("step", [27, 58, 59, 60, 75, 91, 92, 300])
@pytest.mark.parametrize(
    ("fault", "kind"), [("state = previous", "carried-state"), ("optimizer.step()", "modified-in-place")]
)
def test_a_fault_in_a_settled_loop_is_diagnosed_like_an_early_one(step, fault, kind, watched, tmp_path):
    early, late = (fault, "pass") if kind == "carried-state" else ("pass", fault)
    source = f"""
        cell, state = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.zeros(2)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
        for step in range(1, 400):
            previous, state = state, state.detach()
            if step == {step}: {early}
            state = cell(state).tanh()
            if step == {step}: {late}  # late
            optimizer.zero_grad()
            state.sum().backward()
            optimizer.step()
    """
    (finding,) = watched(source).findings
    line = support.line_of(tmp_path / "main.py", "= cell(" if kind == "carried-state" else "# late")
    assert (finding.kind, finding.step, finding.origin.line) == (kind, step, line)
