"""Which steps get a closer look: enough to see a fault, and few enough to be cheap."""

import sys

import pytest
import torch
from torch import nn

import devices
import gradsan
from gradsan.kinds import Detector
from gradsan.model.events import Call
from gradsan.model.site import Site
from gradsan.observe import budget, sampler
from gradsan.observe.graph import backward
from gradsan.observe.heap import holders, stores
from gradsan.observe.schedule import Schedule
from gradsan.session import current
from gradsan.session import session as sessions
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session

LINE = (Site("main.py", 1),)


@pytest.fixture
def brief_trace(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


def calls_of(step, steps, **options):
    with gradsan.watch(**options):
        session = current.session()
        for number in range(steps):
            step(number)
        session.recorder.settle()
    return list(session.history.calls)


def walked(calls):
    return [call.step for call in calls if call.was_walked]


def traced(calls):
    return [call.step for call in calls if call.traced]


def step_on(size):
    weight = torch.ones(size, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step(number):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    return step


def test_a_small_program_is_traced_whole():
    assert len(traced(calls_of(step_on(2), 100))) == 100


def test_a_program_with_large_tensors_is_not():
    assert len(traced(calls_of(step_on(50_000), 100))) < 60


def test_the_trace_ends_also_if_the_steps_have_next_to_no_ops():
    weight = torch.ones((), requires_grad=True)
    assert len(traced(calls_of(lambda number: weight.backward(), 480))) < 440


def test_the_trace_of_one_long_forward_pass_ends(monkeypatch):
    monkeypatch.setattr(sampler, "MOST_TRACED_OPS", 50)
    value = torch.ones(2)
    with gradsan.watch():
        assert current.session().recorder.tracer.is_on
        for _ in range(60):
            value = value + 1
        assert not current.session().recorder.tracer.is_on


@pytest.mark.usefixtures("brief_trace")
def test_few_steps_of_a_loop_are_walked_unless_all_are_asked_for():
    assert len(walked(calls_of(step_on(2), 100))) < 25
    assert len(walked(calls_of(step_on(2), 100, trace=True))) == 100


@pytest.mark.usefixtures("brief_trace")
def test_a_parameter_that_is_made_in_every_step_does_not_keep_the_looks_going():
    step = step_on(2)
    calls = calls_of(lambda number: (nn.Parameter(torch.ones(1)), step(number)), 200)
    assert len(walked(calls)) < 50


@pytest.mark.usefixtures("brief_trace")
def test_nor_does_a_bad_batch_in_every_third_step():
    weight = torch.ones(2, requires_grad=True)

    def step(number):
        (weight.sum() + (float("inf") if number % 3 == 0 else 0)).backward()

    assert len(walked(calls_of(step, 200))) < 100


def test_a_graph_that_is_too_large_is_not_walked(monkeypatch):
    monkeypatch.setattr(backward, "MOST_NODES", 3)
    weight = torch.ones(2, requires_grad=True)
    assert walked(calls_of(lambda number: weight.sin().cos().exp().sum().backward(), 3)) == []


def test_walks_of_one_model_share_their_set_of_leaves():
    first, second = calls_of(step_on(2), 2)
    assert first.depends is second.depends


def test_early_looks_are_free_at_first_and_are_then_earned_by_time(monkeypatch):
    now = 0
    monkeypatch.setattr(budget.time, "monotonic", lambda: now)
    allowed = budget.Budget()
    allowed.spend(50_000)
    assert allowed.has_room
    allowed.spend(200_000)
    assert not allowed.has_room
    now = 3600
    assert allowed.has_room


def test_audits_thin_out_when_nothing_changes():
    schedule = Schedule(every_step=True)
    audits = 0
    for step in range(1, 201):
        call = Call(step - 1, step, LINE)
        schedule.count(call)
        audits += schedule.audits(call)
    assert 10 < audits < 30


def test_an_inner_loop_of_an_earlier_step_does_not_stop_a_later_trace():
    schedule = Schedule(every_step=False)
    walks = [schedule.walks(Call(index, 1, LINE)) for index in range(5)]
    assert walks == [True, True, True, False, False]
    schedule.trace_after(50)
    assert schedule.traces_after(Call(5, 50, LINE))


@pytest.mark.parametrize(
    ("previous", "is_walked"),
    [({}, True), ({"retains": True}, False), ({"leaves": frozenset()}, False)],
    ids=["may have freed them unseen", "retained them", "was walked itself"],
)
def test_old_nodes_are_walked_only_if_the_call_before(previous, is_walked):
    earlier = Call(0, 1, LINE, sequences=range(10, 10), **previous)
    call = Call(1, 1, LINE, top_sequence=5)
    assert Schedule(every_step=False).walks_to_see_what_is_freed(call, earlier) is is_walked


def test_searches_of_the_heap_get_shorter_if_they_keep_running_out(monkeypatch):
    search, limits = holders.search, []
    monkeypatch.setattr(sessions, "_MOST_UNFINISHED_SEARCHES", 2)
    monkeypatch.setattr(holders, "ROUTINE", holders.Limits(0, 0, 8))
    monkeypatch.setattr(
        holders, "search", lambda *given, **options: limits.append(given[1]) or search(*given, **options)
    )
    calls_of(step_on(2), 3)
    assert limits[0] is holders.ROUTINE
    assert holders.BRIEF in limits


def test_the_search_for_a_line_that_stores_ends_if_none_does(monkeypatch):
    monkeypatch.setattr(stores, "_MOST_EVENTS", 20)
    if sys.gettrace():
        pytest.skip("a debugger or coverage has the trace function")
    finder = stores.StoreFinder({})
    finder.find("kept", lambda: 3)
    tracers = []
    for _ in range(50):
        tracers.append(sys.gettrace())
    finder.stop()
    assert tracers[0] and not tracers[-1]


def late(action):
    """A loop that has long settled, and does something new in its step 150."""
    step = step_on(2)
    return calls_of(lambda number: (number == 149 and action(), step(number)), 160)


NEW_THINGS = {
    "a line": lambda: torch.ones(1, requires_grad=True).exp(),
    "a parameter": lambda: nn.Parameter(torch.ones(1)),
}


@pytest.mark.usefixtures("brief_trace")
@pytest.mark.parametrize("name", NEW_THINGS)
def test_something_new_in_a_settled_loop_gets_a_look(name):
    assert 151 not in traced(late(lambda: None))
    assert 151 in traced(late(NEW_THINGS[name]))


@pytest.mark.usefixtures("brief_trace")
def test_a_kind_gets_the_step_that_it_asks_for():
    class Asking(Detector):
        kind = "asking"

        def on_backward(self, call, seen):
            if call.step == 1:
                seen.walk_in(150)
            return ()

    step = step_on(2)
    session = Session(FindingLog(), also=[Asking()])
    current.push(session)
    try:
        for number in range(160):
            step(number)
    finally:
        current.pop(session, "finished")
    assert [number for number in walked(session.history.calls) if number > 140] == [150]


def test_training_is_traced_though_making_the_data_used_up_the_trace(monkeypatch):
    monkeypatch.setattr(sampler, "MOST_TRACED_OPS", 50)
    with gradsan.watch():
        data = [torch.ones(2) + number for number in range(60)]
        layer = nn.Linear(2, 1)
        torch.optim.SGD(layer.parameters(), lr=0.1)
        layer(data[0]).backward()
        assert current.session().history.calls[0].traced


def test_a_long_forward_pass_stops_reading_whole_stacks(monkeypatch):
    monkeypatch.setattr(sampler, "_LONGEST_EXACT_FORWARD", 100)
    value = torch.ones(1, requires_grad=True)
    with gradsan.watch():
        for _ in range(200):
            value = value.sin()
        assert not current.session().recorder.sampler.whole_stacks


@pytest.mark.usefixtures("brief_trace")
def test_a_settled_loop_is_logged_in_batches_and_no_call_is_lost():
    step, waiting = step_on(2), []
    with gradsan.watch():
        session = current.session()
        for number in range(170):
            step(number)
            waiting.append(len(session.recorder.log.entries))
    assert not any(waiting[:25])
    assert max(waiting) > 20
    assert [call.step for call in session.history.calls] == list(range(1, 171))


@pytest.mark.usefixtures("brief_trace")
def test_a_long_run_is_traced_again():
    assert max(traced(calls_of(step_on(2), 600))) > 200


@pytest.mark.usefixtures("brief_trace")
def test_a_leak_that_starts_late_is_counted_without_delay():
    model = nn.Sequential(*[nn.Linear(1, 1) for _ in range(4)])
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.01), []
    with gradsan.watch() as watch:
        for step in range(300):
            optimizer.zero_grad()
            loss = model(torch.ones(1))
            loss.backward()
            optimizer.step()
            if step >= 130:
                kept.append(loss)
            if watch.findings:
                break
    assert len(kept) < 55


@pytest.mark.usefixtures("brief_trace")
def test_a_graph_that_is_retained_on_a_gpu_is_not_walked_for_every_answer():
    weight = torch.ones(2, requires_grad=True)
    with devices.late_answers():
        loss = weight.exp().sum()
        calls = calls_of(lambda number: torch.autograd.grad(loss, weight, retain_graph=True), 150)
    assert len([step for step in walked(calls) if step > 60]) < 10
