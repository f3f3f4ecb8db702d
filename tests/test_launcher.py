"""`gradsan run` against plain Python."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import pytest

import forked
import support
from support import CARRIED, cli, python, run, write

PROBE = """
    import os, sys
    print(sys.argv, __name__, os.path.basename(__file__), sys.path, sys.flags, repr(sys.stdin.read()))
    print(getattr(sys.modules.get("sitecustomize"), "MINE", None), "torch" in sys.modules)
    sys.exit(7)
"""
CAUGHT = """
    y = torch.ones(1, requires_grad=True).exp()
    y.backward()
    try:
        y.backward()  # second
    except RuntimeError:
        pass
"""


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"], ["--", sys.executable, "main.py"]])
def test_the_program_sees_what_it_would_under_python(target, tmp_path):
    write(tmp_path, PROBE, prelude="")
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", "MINE = 1", "sitecustomize.py", prelude="")
    options = {"cwd": tmp_path, "input": "typed", "env": {"PYTHONPATH": str(tmp_path / "site")}}
    arguments = ["--json", "x", "--", "-h", "a b"]
    plain = python(*target[-1 if target[0] == "--" else 0 :], *arguments, **options)
    done = cli("run", *target, *arguments, **options)
    assert (done.returncode, done.stdout) == (7, plain.stdout)
    assert "1 False" in done.stdout
    assert "NOTHING WAS WATCHED" in done.stderr


def test_the_traceback_is_unchanged_and_the_report_follows_it(tmp_path):
    write(tmp_path, CARRIED)
    plain, (done, report) = python("main.py", cwd=tmp_path), run("main.py", cwd=tmp_path)
    assert done.returncode == plain.returncode == 1
    assert done.stderr.startswith(plain.stderr + "\nerror[carried-state]")
    assert (report["schema"], report["findings"][0]["severity"], report["findings"][0]["origin"]["line"]) == (
        1,
        "error",
        7,
    )
    shown = cli("report", "report.json", cwd=tmp_path)
    assert shown.stderr == done.stderr.removeprefix(plain.stderr + "\n")


@pytest.mark.parametrize(
    ("options", "comment", "config", "status", "silenced"),
    [
        ([], "", "", 0, 0),
        (["--strict"], "", "", 23, 0),
        (["--strict", "--ignore", "shared-graph"], "", "", 0, None),
        (["--strict"], "gradsan: ignore[no-graph, shared-graph]", "", 0, 1),
        ([], "gradsan: ignore[no-graph]", "strict = true", 23, 0),
        (["--strict"], "", 'ignore = ["shared-graph"]', 0, None),
    ],
)
def test_strict_and_silencing(options, comment, config, status, silenced, tmp_path):
    write(tmp_path, CAUGHT.replace("second", comment))
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradsan]\n{config}\n")
    done, report = forked.run(*options, "main.py", cwd=tmp_path)
    assert (done.returncode, report["silenced"]) == (status, silenced or 0)  # an ignored kind is not looked for
    assert [finding["severity"] for finding in report["findings"]] == ["warning"] * (silenced == 0)
    assert ("1 silenced" in done.stderr) == bool(silenced)


@pytest.mark.parametrize(
    ("arguments", "config", "cause"),
    [
        (["run"], "", "nothing to run"),
        (["run", "missing.py"], "", "no such script: missing.py"),
        (["run", "-m", "missing"], "", "no module named 'missing'"),
        (["run", "--", "missing-program"], "", "command not found"),
        (["run", "--jsno", "main.py"], "", "--jsno"),
        (["run", "--ignore", "carried", "main.py"], "", "did you mean carried-state"),
        (["run", "--json", "no/such/r.json", "main.py"], "", "cannot write no/such/r.json"),
        (["run", "--json", ".", "main.py"], "", "is a directory"),
        (["run", "--json", "main.py", "main.py"], "", "will not write"),
        (["run", "main.py"], "[tool.gradsan]\nignroe = []", "no setting 'ignroe'"),
        (["run", "main.py"], "[tool.gradsan]\nignore = 'no-graph'", "must be a list"),
        (["run", "main.py"], "[tool.gradsan\n", "pyproject.toml"),
        (["main.py"], "", "gradsan run main.py"),
        (["explain", "leak"], "", "did you mean graph-leak"),
    ],
)
def test_bad_input_gets_one_line_before_anything_runs(arguments, config, cause, tmp_path):
    write(tmp_path, "print('ran')", prelude="")
    (tmp_path / "pyproject.toml").write_text(config)
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_missing_torch(tmp_path):
    write(tmp_path, "print('ran')", prelude="")
    source = os.path.dirname(os.path.dirname(sys.modules["gradsan"].__file__))
    (tmp_path / "only").mkdir()
    (tmp_path / "only" / "gradsan").symlink_to(os.path.join(source, "gradsan"))
    done = python("-S", "-m", "gradsan", "run", "main.py", cwd=tmp_path, env={"PYTHONPATH": "only"})
    assert (done.returncode, done.stderr.count("\n"), "torch is not installed" in done.stderr) == (2, 1, True)


def test_child_processes_are_watched(tmp_path):
    write(tmp_path, CARRIED, "child.py")
    write(tmp_path, "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'], check=True)", prelude="")
    _, report = run("main.py", cwd=tmp_path)
    assert ([finding["kind"] for finding in report["findings"]], report["processes"]) == (["carried-state"], 1)


def start(tmp_path, source, **options):
    write(tmp_path, source, prelude="")
    command = [sys.executable, "-m", "gradsan", "run", "--json", "report.json", "main.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen(command, cwd=tmp_path, **pipes, **options)
    first = process.stdout.readline()
    time.sleep(0.3)  # the supervisor sets its handlers just after the start
    return process, first


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_each_signal_arrives_once(send, number, tmp_path):
    source = f"""
        import signal, time
        got = []
        signal.signal({int(number)}, lambda *_: got.append(1))
        print(flush=True)
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(got))
    """
    process, _ = start(tmp_path, source)
    send(process.pid, number)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("1\n", 0)


def test_death_by_signal_is_passed_on(tmp_path):
    process, _ = start(tmp_path, "import time\nprint(flush=True)\ntime.sleep(60)")
    process.terminate()
    process.communicate(timeout=30)
    assert process.returncode == json.loads((tmp_path / "report.json").read_text())["exit_status"] == -signal.SIGTERM


def test_killing_the_supervisor_ends_the_program(tmp_path):
    process, _ = start(
        tmp_path,
        "import time\nprint(flush=True)\ntime.sleep(100)\nprint('alive')",
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    process.kill()
    assert process.communicate(timeout=30)[0] == ""


def test_a_terminal_and_pdb_work(tmp_path):
    write(
        tmp_path,
        "import sys\ntty = sys.stdin.isatty() and sys.stdout.isatty()\nbreakpoint()\n"
        + support.textwrap.dedent(CARRIED),
    )
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "gradsan", "run", "main.py"], {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    process = subprocess.Popen(command, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    while b"(Pdb)" not in screen:
        screen += os.read(ours, 4096)
    os.write(ours, b"p ('terminal', tty)\ncontinue\n")
    with pytest.raises(OSError):  # the end of a terminal's output
        while True:
            screen += os.read(ours, 4096)
    assert process.wait() == 1
    assert b"('terminal', True)" in screen and b"error[carried-state]\x1b[0m" in screen


def test_importing_gradsan_is_light(tmp_path):
    code = "import sys, gradsan, gradsan.cli.run; print({'torch', 'rich', 'pygraphviz'} & set(sys.modules))"
    assert python("-c", code, cwd=tmp_path).stdout == "set()\n"


TRAINS = """
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()
"""


def test_a_clean_run_never_imports_what_only_a_finding_needs(tmp_path):
    script = support.write(tmp_path, TRAINS)
    done = support.cli("run", script, cwd=tmp_path, env={"PYTHONVERBOSE": "1"})
    imported = set(re.findall(r"^import '([\w.]+)'", done.stderr, re.MULTILINE))
    assert "gradsan: no findings" in done.stderr
    assert {"gradsan.launch.collector", "gradsan.kinds.graph_leak.deciding"} <= imported
    unneeded = r"explaining|fix\.edits|report\.(pictures|tables)|model\.(comparison|gradients|memory|picture)|libcst"
    assert [name for name in imported if re.search(unneeded, name)] == []


def test_findings_are_explained_after_the_program_has_left_its_folder_and_emptied_its_path(tmp_path):
    source = """
        import os, sys
        layer, history = nn.Linear(2, 1), []
        os.chdir(os.sep)
        sys.path.clear()
        for x in torch.randn(60, 4, 2):
            loss = layer(x).pow(2).mean()
            loss.backward()
            history.append(loss)
        loss.backward()
    """
    _, report = support.run(support.write(tmp_path, source), cwd=tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == ["shared-graph", "graph-leak"]
    assert report["notices"] == []
