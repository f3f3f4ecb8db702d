"""What only the rest of the run can tell from a fault: graphs that wait, windows, targets and retained graphs."""

import sys

import pytest
import torch

import events
import forked
import gradsan
import support
from gradsan.kinds import Provisional
from gradsan.model.finding import Finding
from gradsan.model.history import History
from gradsan.observe.heap import holders
from gradsan.session import current
from gradsan.session.context import LiveContext
from gradsan.session.findings import FindingLog
from gradsan.session.suspicions import Suspicions

ACTOR_CRITIC = """
    actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
    actor_optimizer = torch.optim.SGD(actor.parameters(), lr=0.1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    kept = []
    for length in {lengths}:
        log_probs, rewards = [], []
        for state in torch.randn(length, 4):
            policy = torch.distributions.Categorical(logits=actor(state))
            action = policy.sample()
            log_probs.append(policy.log_prob(action))
            rewards.append(float(action))
            critic_optimizer.zero_grad()
            (critic(state) - rewards[-1]).pow(2).sum().backward()
            critic_optimizer.step()
        actor_loss = -(torch.stack(log_probs) * torch.tensor(rewards)).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()
        {tail}
"""


@pytest.mark.parametrize("lengths", [[25], [60, 60], [10, 10, 45, 200, 200]], ids=str)
def test_graphs_that_wait_for_the_end_of_an_episode_are_no_leak(lengths, watched):
    outcome = watched(ACTOR_CRITIC.format(lengths=lengths, tail=""))
    assert (outcome.error, outcome.kinds) == (None, [])


def test_the_losses_of_all_episodes_are_a_leak(watched):
    (finding,) = watched(ACTOR_CRITIC.format(lengths=[10] * 12, tail="kept.append(actor_loss)")).findings
    assert (finding.kind, finding.names[0]) == ("graph-leak", "kept")


def test_a_trial_that_stops_inside_an_episode_has_nothing_to_fix(tmp_path):
    support.write(tmp_path, ACTOR_CRITIC.format(lengths=[60, 500], tail=""))
    done = forked.cli("fix", "--steps", "400", "main.py", cwd=tmp_path)
    assert (done.returncode, "nothing to fix" in done.stderr) == (0, True)


LOOP = """
    layer, other, kept = nn.Linear(4, 1), nn.Linear(4, 1).requires_grad_(False), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range({steps}):
        x = torch.randn(2, 4, requires_grad=True)
        loss = layer(x).tanh().mean()
        {before}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {after}
"""


def kinds_with_globals_alive(source, folder):
    """A small pile is looked for at the end, when the variables of a program that ran in this process are gone."""
    support.write(folder, source)
    done, report = forked.run("main.py", cwd=folder)
    assert (done.returncode, report["notices"]) == (0, [])
    return [finding["kind"] for finding in report["findings"]]


def loop(after="", steps=100, before=""):
    return LOOP.format(steps=steps, before=before, after=after)


@pytest.mark.parametrize(
    "source",
    [
        loop("kept = [*kept[-1300:], loss]", steps=1400),
        loop("if step % 5 == 0: kept = [*kept[-50:], loss]", steps=400),
        loop("if step % 10 == 9: kept = [*kept[-20:], layer(x)]", steps=300),
        loop("kept = sorted([*kept, layer(x).sum()], key=lambda _: torch.rand(()))[:25]", steps=300),
    ],
    ids=["long", "sparse", "short and unused", "a sample"],
)
def test_a_collection_that_stops_growing_is_no_leak(source, tmp_path):
    assert kinds_with_globals_alive(source, tmp_path) == []


@pytest.mark.parametrize(
    "source",
    [
        loop("if step % 10 == 9: kept.append(loss)", steps=600),
        loop("kept.append(loss)") + "    for x in torch.randn(30, 4):\n        layer(x).sum().backward()\n",
    ],
    ids=["every tenth loss", "before another loop"],
)
def test_a_list_that_grows_slowly_or_for_a_while_is_a_leak(source, watched):
    (finding,) = watched(source).findings
    assert (finding.kind, finding.names[0]) == ("graph-leak", "kept")


def test_a_validation_loss_that_is_kept_once_an_epoch_is_a_leak(tmp_path):
    source = loop("if step % 10 == 9: kept.append(layer(x).mean())", steps=300)
    assert kinds_with_globals_alive(source, tmp_path) == ["graph-leak"]


def test_a_gradient_penalty_does_not_hide_a_leak_elsewhere(watched):
    penalty = "if step % 4 == 0: loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].pow(2).sum()"
    (finding,) = watched(loop("other.weight.mul_(0.9).add_(layer.weight, alpha=0.1)", before=penalty)).findings
    assert (finding.kind, finding.names[0]) == ("graph-leak", "other.weight")
    assert "+ with torch.no_grad():" in str(finding)


@pytest.mark.parametrize("stored", ["loss", "layer(x).sum()"])
def test_a_leak_is_reported_though_the_search_for_its_holder_gives_up(stored, watched, monkeypatch):
    monkeypatch.setattr(holders, "FULL", holders.Limits(1, 1.0, 1))
    assert watched(loop(f"kept.append({stored})")).kinds == ["graph-leak"]


@pytest.mark.parametrize(
    ("call", "kinds"), [("Net()(xs)", []), ("Net().forward(xs)", []), ("forward(Net(), xs)", ["graph-leak"])]
)
def test_time_steps_are_known_by_the_call_of_a_module_and_not_by_a_name(call, kinds, watched):
    source = f"""
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.eval()
            def forward(self, xs):
                return forward(self, xs)
        def forward(net, xs):
            outputs = []
            for x in xs:
                outputs.append(F.linear(x, net.weight).tanh())
        xs = torch.randn(300, 2)
        {call}
    """
    assert watched(source).kinds == kinds


MATCHING = """
    net, image = nn.Linear(4, 1), torch.randn(4, requires_grad=True)
    optimizer = torch.optim.SGD([image, *net.parameters()], lr=0.01)
    def slope(x, **options):
        return torch.autograd.grad(net(x).tanh().sum(), net.weight, **options)[0]
    for secret in torch.randn({secrets}, 4):
        target = slope(secret)
        for step in range(5):
            optimizer.zero_grad()
            (slope(image, create_graph=True) - target).pow(2).sum().backward()
            optimizer.step()
"""


@pytest.mark.parametrize("secrets", [1, 3])
def test_a_gradient_that_many_steps_imitate_is_a_target(secrets, watched):
    outcome = watched(MATCHING.format(secrets=secrets))
    assert (outcome.error, outcome.kinds) == (None, [])


def test_a_penalty_that_only_some_steps_take_is_no_target(watched):
    penalty = "if step % 4 == 0: loss = loss + torch.autograd.grad(loss, x, retain_graph=True)[0].pow(2).sum()"
    assert watched(loop(before=penalty, steps=20)).kinds == ["constant-gradient"]


def test_what_a_custom_backward_retains_is_not_blamed_on_the_call_around_it(watched):
    source = """
        layer = nn.Linear(4, 4)
        class Recomputed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.x = x
                return layer(x)
            @staticmethod
            def backward(ctx, grad):
                with torch.enable_grad():
                    return None, *torch.autograd.grad(layer(ctx.x), layer.weight, grad, retain_graph=True)
        for x in torch.randn(30, 4):
            Recomputed.apply(x, layer.weight).sum().backward()
    """
    outcome = watched(source)
    assert (outcome.error, outcome.kinds) == (None, [])


@pytest.mark.parametrize(
    ("ending", "steps", "stands"), [("finished", 5, 1), ("cut short", 5, 0), ("cut short", 500, 1)]
)
def test_a_run_that_is_cut_short_soon_does_not_prove_that_a_turn_never_comes(ending, steps, stands):
    log = FindingLog()
    suspicions = Suspicions(log, pytest.fail)
    suspicions.add(Provisional(Finding("step-order", "never steps"), awaits_turn=True), step=1)
    suspicions.review(events.Seen(History(step=steps), ending=ending))
    assert len(log.findings()) == stands


@pytest.mark.parametrize("is_evaluation", [False, True])
def test_a_frozen_backbone_does_not_make_training_an_evaluation(is_evaluation):
    parts = [torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(size)]) for size in (5, 2)]
    parts[0].eval()
    parts[1].train(not is_evaluation)
    with gradsan.watch():
        seen = LiveContext(current.session()._instruments, None, sys._getframe())
        assert seen.in_eval_mode() is is_evaluation


def test_the_end_of_a_cell_audits_the_weights():
    layer = torch.nn.Linear(1, 1)
    with gradsan.watch():
        session = current.session()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
        for _ in range(5):
            optimizer.zero_grad()
            layer(torch.ones(1)).backward()
            optimizer.step()
        assert session.log.findings() == []
        session.end_cell()
        assert [finding.kind for finding in session.log.findings()] == ["untrained-parameter"]
