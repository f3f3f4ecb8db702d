"""A run that crashed, was not watched whole or was too short never reads as a clean one."""

import pytest

import forked
import gradsan
import support
from gradsan.session.findings import MOST_FINDINGS

TRAINING = """
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net.extra = {extra}([nn.Linear(2, 2)])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for x in torch.randn({steps}, 2):
        optimizer.zero_grad()
        net.extra[0](net[1](net[0](x){cut})).sum().backward()
        optimizer.step()
"""


def training(steps, extra="nn.ModuleList", cut=""):
    return TRAINING.format(steps=steps, extra=extra, cut=cut)


@pytest.mark.parametrize(
    "ending",
    [
        "int('x')  # here",
        "try: int('x')  # here\n    except ValueError: sys.exit(1)",
        "def work(): int('x')  # here\n    (worker := Process(target=work)).start(), worker.join(), sys.exit(1)",
    ],
    ids=["uncaught", "caught by a launcher", "in a worker"],
)
def test_a_crash_is_said_first_in_every_form(ending, tmp_path, line):
    imports = "import sys\nfrom multiprocessing import get_context\nProcess = get_context('fork').Process\n"
    support.write(tmp_path, f"{training(30)}    {ending}", prelude=support.PRELUDE + imports)
    done, report = forked.run("--html", "page.html", "main.py", cwd=tmp_path)
    words = f"the run crashed at main.py:{line('# here')} with ValueError: invalid literal"
    assert (done.returncode, report["crash"]["error"][:10], report["findings"]) == (1, "ValueError", [])
    assert words in done.stderr.splitlines()[-2] and "no findings in the part that was checked" in done.stderr
    assert words in (tmp_path / "page.html").read_text("utf-8")
    assert words in forked.cli("report", "report.json", cwd=tmp_path).stderr.splitlines()[0]


@pytest.mark.parametrize(("steps", "is_short"), [(5, True), (20, False)])
def test_a_short_run_names_what_it_cannot_rule_out(steps, is_short, tmp_path):
    path = support.write(tmp_path, training(steps))
    done, report = forked.run("main.py", cwd=tmp_path)
    with gradsan.watch() as watch:
        support.execute(path)
    assert report["too_short_for"] == watch.too_short_for
    assert ({"graph-leak", "needless-retain"} <= set(watch.too_short_for)) == is_short
    assert "carried-state" not in watch.too_short_for
    assert ("steps is too short to rule out graph-leak" in done.stderr) == is_short


@pytest.mark.parametrize("steps", [3, 5, 10])
@pytest.mark.parametrize(("fault", "name"), [({"extra": "list"}, "net.extra"), ({"cut": ".detach()"}, "net[0]")])
def test_a_short_run_decides_what_it_can(steps, fault, name, watched):
    (finding,) = watched(training(steps, **fault)).findings
    assert (finding.kind, finding.names[0]) == ("untrained-parameter", name)


def test_the_cap_is_said_and_keeps_the_error_that_ends_the_run(tmp_path):
    reads = "(torch.ones(1, requires_grad=True) * 2).grad\n" * (MOST_FINDINGS + 1)
    support.write(tmp_path, f"{reads}torch.ones(1, requires_grad=True).numpy()")
    _, report = forked.run("main.py", cwd=tmp_path)
    assert (report["findings"][0]["kind"], len(report["findings"])) == ("forbidden-operation", MOST_FINDINGS + 1)
    assert report["notices"] == [f"only the first {MOST_FINDINGS} warnings are reported"]


def test_pytest_says_what_was_not_checked(tmp_path):
    source = """
        def test_short():
            torch.ones(1, requires_grad=True).exp().backward()

        def test_unwatched():
            from gradsan.session import current
            current.session().recorder.describe = None
            test_short()

        def test_refused():
            weight = torch.ones(1, requires_grad=True)
            weight.add_(1)
    """
    path = support.write(tmp_path, source, "test_it.py")
    printed = forked.python("-m", "pytest", "--gradsan", path, cwd=tmp_path).stdout
    assert "gradsan: 1 test took too few steps to rule out graph-leak" in printed
    assert "test_unwatched, stopped watching" in printed and "error[forbidden-operation]: `weight`" in printed


def test_a_forked_worker_does_not_count_its_parents_calls(tmp_path):
    source = """
        import multiprocessing
        for _ in range(3):
            torch.ones(1, requires_grad=True).backward()
        worker = multiprocessing.get_context("fork").Process(target=print)
        worker.start()
        worker.join()
    """
    assert forked.run(support.write(tmp_path, source), cwd=tmp_path)[1]["backward_calls"] == 3
