"""How far a trial goes, what it measures on the way, and what it takes for rounding. It is played in this process."""

import io
import itertools
import json
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest
import spies
import torch
from torch import nn

import support
from gradsan.compare import commands
from gradsan.fix.search import Search, State
from gradsan.fix.workspace import Workspace
from gradsan.launch.config import Config
from gradsan.model.codec import decode
from gradsan.model.finding import Finding, Fix, Patch, Report
from gradsan.model.run import Run
from gradsan.model.trial import Orders, Progress, Sketch, Snapshot, Value
from gradsan.session import current
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session
from gradsan.trials import comparison, runner, state, steps
from gradsan.trials.inside import ending
from gradsan.trials.measuring import progress, snapshots, values, variables
from gradsan.trials.sandbox import environment, probing, processes
from gradsan.trials.sandbox.containment import Containment, Folder, Outcome
from gradsan.trials.untouched import Agreement, Untouched

LOOP = """
import sys
model, kept = nn.Linear(2, 1), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, {steps} + 1):
    sys.modules["gradsan.trials.measuring.progress"].time.sleep({seconds})
    optimizer.zero_grad()
    loss = model(torch.randn(3, 2)).tanh().sum()
    loss.backward()
    optimizer.step()
    {also}
"""


class Log(FindingLog):
    def __init__(self):
        super().__init__()
        self.told = []

    def publish(self, event, **fields):
        if event == "trial":
            self.told.append(json.dumps(fields["progress"]))


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Runs the loop as the trial of an edit for a fault in step 1. Each step takes `seconds`."""
    monkeypatch.setattr(progress, "wait_to_be_ended", sys.exit)
    roots = variables._roots
    monkeypatch.setattr(variables, "_roots", lambda frames: roots([]))  # the frames are mostly the test's

    def run(steps, seconds=0, also="pass", seconds_per_look=1):
        monkeypatch.setattr(
            snapshots, "time", SimpleNamespace(thread_time=itertools.count(0, seconds_per_look).__next__)
        )
        monkeypatch.setattr(progress, "time", spies.Clock())
        log = Log()
        helper = progress.TrialProgress(Orders(1000, past=1), log, lambda: 0)
        session = Session(log, also=[helper])
        with redirect_stdout(io.StringIO()), helper._undo:
            helper.join(session)
            current.push(session)
            error, _ = support.execute(support.write(tmp_path, LOOP.format(steps=steps, seconds=seconds, also=also)))
            current.pop(session, "finished")
        assert log.notices == []
        assert not isinstance(error, Exception) or log.findings(), error
        parts = [decode(Progress, json.loads(text)) for text in log.told]
        whole = Progress(parts[-1].step, stopped=isinstance(error, SystemExit))
        for part in parts:
            whole.measures += part.measures
            whole.snapshots += part.snapshots
        return Run(Report(log.findings()), [whole], timed_out=False, last_line="", certain=set())

    return run


def rejection(before, after):
    return comparison.compare(before, after, "nothing", state.Scope()).rejection or ""


def test_a_slow_program_is_stopped_soon(trial):
    run = trial(100, seconds=60)
    assert run.stopped and run.step < 10


def test_even_a_slow_program_shows_a_fault_that_takes_some_steps(trial):
    run = trial(100, seconds=60, also="if step == 5: loss.backward()")
    assert [finding.kind for finding in run.report.findings] == ["shared-graph"]


def test_a_quick_program_goes_far_enough_to_show_a_leak(trial):
    run = trial(500, seconds=0.3, also="kept.append(loss)")
    assert run.stopped and [finding.kind for finding in run.report.findings] == ["graph-leak"]


def test_a_small_program_may_run_to_its_end(trial):
    assert trial(80, seconds=0.01).ended


def test_gradients_that_differ_only_after_some_steps_are_refused(trial):
    before = trial(9)
    after = trial(9, also="if step == 7: model.bias.register_hook(torch.neg)")
    assert rejection(before, after).startswith("step 8: same loss; same gradients for 1 of 2")


def test_harm_between_the_sampled_steps_is_seen_while_looking_is_cheap(trial):
    before = trial(9, also="target = torch.ones(1)", seconds_per_look=0.001)
    after = trial(9, also="target = torch.ones(1) * (step != 6)", seconds_per_look=0.001)
    assert rejection(before, after).startswith("step 7: `target`")


def test_a_long_run_is_measured_in_few_steps(trial):
    (process,) = trial(110).progress
    measured = {measure.step for measure in process.measures}
    assert len(measured) < 30 and max(measured) > 90


def test_of_the_rows_of_a_large_jacobian_only_the_first_are_measured(trial):
    (process,) = trial(1, also="[torch.autograd.grad(model.bias.sum(), model.bias) for _ in range(300)]").progress
    assert len(process.measures) < 250


def test_an_optimizer_for_each_weight_brings_only_a_few_snapshots(trial):
    (process,) = trial(1, also="[torch.optim.SGD([torch.ones(1)], lr=0.1).step() for _ in range(30)]").progress
    assert len(process.snapshots) < 10


def test_a_new_optimizer_in_each_step_brings_only_a_few_searches_for_names(trial):
    with spies.counted(progress.Measuring, "keys") as with_one:
        trial(15)
    with spies.counted(progress.Measuring, "keys") as with_many:
        trial(15, also="kept.append(torch.optim.SGD([torch.ones(1)], lr=0.1))")
    assert len(with_many) - len(with_one) < 5


def test_saving_from_very_many_lines_brings_only_so_many_looks(trial):
    report = "import io\ndef report():\n" + "    torch.save(0, io.BytesIO())\n" * 80 + "report()"
    with spies.counted(values, "of_program") as looks:
        trial(1, also=report)
    assert len(looks) < 60


def measured(**held):
    """The names of the values that are found in a program with these variables."""
    with mock.patch.dict(sys.modules, __main__=SimpleNamespace(**held)):
        return [name.strip("`") for name in values.of_program([], ()) if name.startswith("`")]


@pytest.mark.parametrize(
    "data", [lambda: [0.5] * 10_000, lambda: dict.fromkeys(range(10_000), 0.5)], ids=["list", "dict"]
)
def test_a_large_collection_does_not_crowd_out_what_lies_deeper(data):
    assert "state['means'][0]" in measured(data=data(), state={"means": [torch.ones(1)]})


def test_a_wide_tree_of_numbers_is_measured_only_in_part():
    assert len(measured(tree=[[[0.5] * 30 for _ in range(30)] for _ in range(10)])) < 6000


def test_a_model_with_countless_parts_is_measured_only_in_part(monkeypatch):
    monkeypatch.setattr(variables, "_MOST_IN_MODELS", 50)
    assert len(measured(model=nn.ParameterList(torch.ones(1) for _ in range(100)))) <= 50


def test_of_a_huge_tensor_only_a_sample_is_read(monkeypatch):
    sizes = []
    monkeypatch.setattr(values, "sketch", lambda tensor: sizes.append(tensor.numel()) or Sketch())
    assert measured(table=torch.zeros(1).expand(10**4, 10**4)) == ["table"]
    assert max(sizes) < 10**7


def snapshot(number):
    return Snapshot(1, "backward", {"`weight`": Value("parameter", Sketch([number], number), trained=True)})


def test_state_that_differs_by_rounding_is_the_same():
    (match,) = state.matches([snapshot(1.0)], [snapshot(1.000001)], state.Scope())
    assert match.is_same


@pytest.mark.parametrize(("weight", "is_refused"), [(1.0005, False), (1.01, True)])
def test_weights_may_differ_a_little_more_once_gradients_are_rounded_otherwise(weight, is_refused):
    before, after = Progress(snapshots=[snapshot(1.0)]), Progress(snapshots=[snapshot(weight)])
    result = Untouched(before, after, "nothing", Agreement(steps=1, exact=False), state.Scope()).compare()
    assert bool(result.rejection) == is_refused


def test_a_gradient_that_is_nothing_but_noise_may_differ():
    before = {"weight": Sketch([1.0], 1.0), "bias before a norm": Sketch([1e-8], 1e-8)}
    after = before | {"bias before a norm": Sketch([-3e-8], 3e-8)}
    assert steps.differing(before, after, before, tolerance=1e-3) == []


def test_the_search_gives_up_on_countless_edits_and_keeps_the_finding():
    edits = [Patch([], {}, [str(number)]) for number in range(500)]
    finding = Finding("cut-term", "a cut", fixes=[Fix("reconnect", "Reconnect it.", patches=edits)])
    run = Run(Report([finding], processes=1), [], timed_out=False, last_line="", certain=set())
    search = Search(SimpleNamespace(run=lambda *orders: run), lambda *program: None, [], say=id)
    (left,) = search.left_over(search.fix_all(State(Workspace(), run)))
    assert search.trials < 100 and "was tried and rejected" in left.notes[0]


def test_a_rank_that_lags_a_moment_gets_to_the_same_step(monkeypatch):
    monkeypatch.setattr(runner, "time", clock := spies.Clock())
    ranks = {"first": Progress(stopped=True), "second": Progress()}
    waiting = runner.Runner([], Config(), 100, 300, Containment(), on_step=id)
    waiting._wait(SimpleNamespace(has_ended=False), SimpleNamespace(trial=ranks, poll=lambda: None))
    assert clock.now > 0.5


def test_a_process_that_nobody_ends_leaves_by_itself(monkeypatch):
    monkeypatch.setattr(ending, "time", spies.Clock())
    monkeypatch.setattr(ending, "os", SimpleNamespace(_exit=sys.exit))
    with pytest.raises(SystemExit):
        ending.wait_to_be_ended()


def test_a_sandbox_that_hangs_is_not_used(monkeypatch):
    hanging = SimpleNamespace(start=id, has_ended=False, stop=Outcome)
    monkeypatch.setattr(probing, "time", spies.Clock())
    monkeypatch.setattr(probing.sandbox, "opened", lambda containment: nullcontext(hanging))
    assert probing.strongest(allows_network=False) == Containment()


def test_a_process_that_cannot_die_does_not_hold_the_trial_up_for_ever(monkeypatch):
    monkeypatch.setattr(processes, "time", clock := spies.Clock())
    monkeypatch.setattr(processes, "descendants", lambda: [SimpleNamespace(kill=lambda: None)])
    monkeypatch.setattr(processes.psutil, "wait_procs", lambda family, timeout: clock.sleep(timeout))
    processes.kill_all(None)


@pytest.mark.skipif(sys.platform != "linux", reason="the length is Linux's")
def test_a_long_temporary_folder_leaves_room_for_the_name_of_a_socket(tmp_path):
    folder = Folder(str(tmp_path / ("long" * 25)))
    with ExitStack() as cleanup:
        temporary = environment.for_trial(Containment(), folder, cleanup)["TMPDIR"]
        assert support.Path(temporary).resolve() == support.Path(folder.temporary).resolve()
    assert len(f"{temporary}/pymp-12345678/listener-12345678") < 108


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux refuses anything")
def test_of_countless_refused_servers_only_some_are_named(tmp_path):
    from gradsan.trials.sandbox.linux.confinement import Confinement

    confinement = Confinement(Containment(has_filter=True), Folder(str(tmp_path)))
    confinement._choose_rules()
    for number in range(1000):
        confinement._network._verdict(f"server {number}", is_own=False)
    assert confinement.refused_addresses[0] == "server 0" and len(confinement.refused_addresses) < 50


@pytest.mark.parametrize("chatter", ["step\n" * 1000, "." * 10**6 + "\n"], ids=["many lines", "one endless line"])
def test_only_the_end_of_what_a_failed_side_printed_is_shown(chatter, tmp_path):
    folder = Folder(str(tmp_path))
    output = support.Path(folder.output)
    output.parent.mkdir(exist_ok=True)
    output.write_text(f"{chatter}ValueError")
    shown = commands._last_output(folder)
    assert shown[-1] == "ValueError" and len(shown) < 30 and len(shown[0]) < 10**5
