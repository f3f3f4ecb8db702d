"""Weights that do not move: what is said about them, and what is not taken as proof."""

import textwrap
from dataclasses import replace

import pytest
from programs.untrained_parameter import SETUP

import devices
from events import Run, Seen, at, standing
from gradsan.kinds import registry
from gradsan.kinds.untrained_parameter.deciding import standstill
from gradsan.model.events import Audit, ParameterMade
from gradsan.model.history import History
from gradsan.model.holder import Holder, Part
from gradsan.model.leaves import LeafState, Owner, Place
from gradsan.observe import sampler

HELD = frozenset({0})


@pytest.fixture(autouse=True)
def brief_trace(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


def program(source):
    return textwrap.dedent(SETUP) + textwrap.dedent(source)


REPLACED = {
    "a head, while the body trains": "optimizer = descent(model)\nmodel.head = nn.Linear(4, 4)",
    "a model, while the old one is kept": "optimizer, old = descent(model), model\nmodel = copy.deepcopy(old)",
}


@pytest.mark.parametrize("name", REPLACED)
def test_what_was_replaced_is_told_from_what_was_left_out(name, watched):
    (finding,) = watched(program(REPLACED[name] + "\ntrain(optimizer)")).findings
    assert "the optimizer holds other tensors" in finding.message


def test_the_frozen_weights_of_an_optimizer_count_neither_as_trained_nor_as_trainable(watched):
    source = """
        model.body.requires_grad_(False)
        gain = nn.Parameter(torch.ones(4))
        train(descent(model), lambda x: F.mse_loss(model(x) * gain, x))
    """
    (finding,) = watched(program(source)).findings
    assert finding.figures == {"trained": 20, "total": 24}


def test_many_forgotten_parameters_give_a_report_that_can_be_read(watched):
    names = [f"gain_{number}" for number in range(20)]
    source = "".join(f"{name} = nn.Parameter(torch.ones(4))\n" for name in names)
    source += f"train(descent(model), lambda x: F.mse_loss(model(x) * {' * '.join(names)}, x))"
    assert 1 < len(watched(program(source)).findings) < 10


def test_a_lost_gradient_is_counted_once_though_two_layers_lose_it(watched):
    source = """
        optimizer = descent(model)
        for number, x in enumerate(torch.randn(16, 4, 4), 1):
            optimizer.zero_grad()
            error(x).backward()
            model.head.weight.abs().sum().backward()
            if number % 3 == 0:
                optimizer.step()
    """
    (finding,) = watched(program(source)).findings
    assert "throws away 4 of the 6 gradients" in finding.message


AFTER_THE_STEPS_STOP = {
    "another optimizer goes on": "early.step() if step < 3 else descent(model.head).step()",
    "the program reads the gradients": "early.step() if step < 3 else model.head.weight.grad.norm()",
}


@pytest.mark.parametrize("name", AFTER_THE_STEPS_STOP)
def test_an_optimizer_may_stop_for_good(name, watched):
    source = f"""
        def main():
            early = descent(model)
            for step, x in enumerate(torch.randn(70, 4, 4)):
                model.zero_grad()
                error(x).backward()
                {AFTER_THE_STEPS_STOP[name]}
        main()
    """
    for trace in (False, True):
        outcome = watched(program(source), trace=trace)
        assert (outcome.error, outcome.kinds) == (None, [])


def test_a_scaler_may_skip_the_only_step_of_a_short_run(watched):
    source = """
        optimizer, scaler = descent(model), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for number, x in enumerate(torch.randn(11, 4, 4), 1):
            scaler.scale(1e6 * error(x)).backward()
            if number % 8 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    """
    outcome = watched(program(source))
    assert (outcome.error, outcome.kinds) == (None, [])


def test_a_parameter_that_few_steps_use_is_waited_for(watched, line):
    source = """
        blank = nn.Parameter(torch.ones(4))  # here
        train(descent(model), lambda x: error(x + blank if step % 9 == 0 else x), steps=22)
    """
    (finding,) = watched(program(source)).findings
    assert finding.origin.line == line("# here")


def test_steps_without_backward_are_no_fault_while_a_device_has_yet_to_say_if_weights_move(watched):
    source = (
        "optimizer = descent(model.head)\nfor step in range(20):\n    model.head.bias.data += 0.1\n    optimizer.step()"
    )
    with devices.late_answers():
        outcome = watched(program(source))
    assert (outcome.error, outcome.kinds) == (None, [])


class Training:
    """An optimizer trains `body`. `head` is in none, and gets gradients."""

    def __init__(self):
        self.run, self.detector, self.verdicts = Run(), registry.load("untrained-parameter")(), []
        self.body, self.head = self.run.leaf(), self.run.leaf(None)
        self.states = {
            self.body.index: LeafState(self.body.index, optimizers=HELD, first_step=1, changed=True),
            self.head.index: LeafState(self.head.index, first_step=1),
        }
        self.homes = {self.body.index: home("body", 100), self.head.index: home("head", 200)}

    def make_head(self, **options):
        made = ParameterMade(self.head.index, at(2), 1, **options)
        self.run.history.parameters[made.identity] = made
        self.verdicts += self.detector.on_event(made, Seen(self.run.history))

    def step(self, times=1, **options):
        run = self.run
        for _ in range(times):
            scene = run.begin(6, run.op("Mm", 5, run.op("Mm", 4, self.body), self.head), **options)
            seen = Seen.of(scene, states=self.states, homes=self.homes)
            self.verdicts += self.detector.after_backward(run.finish(scene), seen)
            run.update(7)
            run.next_step()

    def names(self):
        return [one.names[0] for one in standing(self.verdicts, Seen(self.run.history, states=self.states))]


def home(name, identity):
    owners = Owner(identity, "module"), Owner(identity + 1, "tensor")
    return Place(Holder(name, (Part("attribute", "weight", "module"),)), owners)


def test_a_suspicion_gives_way_to_a_later_finding_that_has_the_cause():
    training = Training()
    training.step(4)
    assert training.names() == ["head"]
    training.run.history.explained.add(training.head.index)
    assert training.names() == []


@pytest.mark.parametrize(("leaves", "is_soon"), [(100, True), (3000, False)])
def test_an_old_suspicion_is_soon_checked_again_unless_the_model_is_huge(leaves, is_soon):
    """A weight that starts to train after the last look is reported by mistake."""
    training, asked = Training(), []
    training.step(4)
    seen = Seen(History(step=100), states={number: LeafState(number) for number in range(leaves)})
    seen.walk_in = asked.append
    standing(training.verdicts, seen)
    assert (min(asked) < 110) is is_soon


def test_a_suspicion_is_not_disproved_by_a_later_tensor_with_the_same_id():
    training = Training()
    training.step(4)
    training.states[training.head.index] = LeafState(training.head.index, since=5, changed=True)
    assert training.names() == ["head"]


def test_a_parameter_is_not_excused_by_a_dead_input_of_grad_with_the_same_id():
    training = Training()
    training.step(accumulates=False, inputs=frozenset({training.head.index}))
    training.make_head()
    training.step(4)
    assert training.names() == ["head"]


def test_an_input_is_not_taken_for_a_dead_parameter_with_the_same_id():
    training = Training()
    for step in range(1, 6):
        training.make_head(step=step)
        training.states[training.head.index] = LeafState(training.head.index, is_parameter=False, since=step)
        training.step()
    assert training.verdicts == []


@pytest.mark.parametrize(
    ("unknown", "names"), [({}, ["head"]), ({"changed": None}, []), ({"has_gradient": None}, [])], ids=str
)
def test_a_copy_is_not_taken_to_replace_a_weight_about_which_a_device_has_yet_to_answer(unknown, names):
    training = Training()
    training.make_head(is_copy=True)
    training.states[9] = replace(LeafState(9, optimizers=HELD, has_gradient=False), **unknown)
    training.step(4)
    assert training.names() == names


def standing_still(**state):
    """After 20 updates, in which no audit has found a change."""
    run = Run()
    for _ in range(20):
        run.backward(2, None)
        run.update(3)
        run.next_step()
    leaf = replace(LeafState(0, optimizers=HELD, moved=False), **state)
    return run, Audit(20, optimizers=HELD), {0: leaf}


@pytest.mark.parametrize(
    ("state", "reason"),
    [({}, "no gradient"), ({"moved": None}, None), ({"changed": None}, "no change")],
    ids=["plain", "its values cannot be compared", "sharded, so that its gradient is not seen"],
)
def test_a_standstill_claims_only_what_was_seen(state, reason):
    run, audit, leaves = standing_still(**state)
    stopped = standstill.find(audit, leaves, run.history)
    assert (stopped and stopped.reason) == reason


@pytest.mark.parametrize(
    ("without_rate", "mover", "is_over"),
    [(frozenset(), 0, True), (frozenset(), 1, False), (HELD, 1, True)],
    ids=["its own weight moves", "a later model moves", "a rate of zero was a dry run for a later model"],
)
def test_what_ends_a_standstill_after_its_optimizer_has_stopped(without_rate, mover, is_over):
    run, audit, leaves = standing_still()
    run.history.ledger.record("filled", [0], run.history.begun)
    stopped = standstill.find(replace(audit, without_rate=without_rate), leaves, run.history)
    run.history.step = 30
    moved = {mover: LeafState(mover, has_moved=True, still_since=30)}
    assert standstill.is_over(stopped, moved, run.history) is is_over
