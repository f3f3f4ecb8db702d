"""A GPU's worker thread and late answers, on the CPU. `make test-gpu` runs the real thing."""

from types import SimpleNamespace

import pytest
import torch

import devices
import known
import support
import updates
from gradsan.observe import device, sampler
from gradsan.observe.graph.backward import Backward

SECOND_ORDER = ["curvature_optimizer", "invariant_risk_history", "learned_step_sizes", "reference_guided_denoiser"]


def told(findings):
    return [(f.kind, f.message, f.origin and f.origin.line, [len(fix.patches) for fix in f.fixes]) for f in findings]


@pytest.mark.parametrize("lead", [None, 50_000])
@pytest.mark.parametrize("name", SECOND_ORDER)
@devices.on_a_new_thread
def test_nodes_that_a_worker_made_are_told_as_on_the_cpu(name, lead, tmp_path):
    expected = told(known.assert_diagnosed(name, tmp_path))
    with devices.worker_thread(lead):
        assert told(known.assert_diagnosed(name, tmp_path)) == expected


UNVERSIONED = """
    weight = torch.ones(3, requires_grad=True)
    once = weight.exp()
    for _ in range(12):
        (once * torch.randn(3)).sum().backward(retain_graph=True)
        weight.data -= 0.01 * weight.grad
        weight.grad = None
"""


def test_a_late_answer_finds_a_write_that_bumps_no_version(watched):
    with devices.late_answers():
        assert watched(UNVERSIONED).kinds == ["stale-graph"]


def test_late_answers_do_not_keep_the_looks_going(watched, monkeypatch):
    source = """
        layer, dead = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for x in torch.randn(400, 2):
            (layer(x) + 0 * dead).sum().backward()
            (layer(x) - 0 * dead).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    looks, look = [], Backward.walk
    monkeypatch.setattr(Backward, "walk", lambda *given: looks.append(look(*given)))
    with devices.late_answers():
        assert watched(source).kinds == []
    assert 10 < len(looks) < 80


def test_a_default_device_does_not_hide_who_reads_a_gradient(watched):
    with torch.device("cpu"):
        (finding,) = watched("scaled = torch.ones(2, requires_grad=True) * 2\nprint(scaled.grad)").findings
    assert (finding.kind, finding.names[0]) == ("non-leaf-grad", "scaled")


def test_a_default_device_does_not_hide_that_a_gradient_is_used(tmp_path):
    with torch.device("cpu"):
        assert support.watched(known.copy_correct("cached_gradient_surrogate", tmp_path)).kinds == []


def test_a_default_device_does_not_hide_a_constant_gradient(tmp_path):
    with torch.device("cpu"):
        known.assert_diagnosed("contractive_jacobian_helper", tmp_path)


@pytest.mark.parametrize("written", ["model.gain", "model.gain.data"])
def test_a_first_update_that_comes_before_the_answer_is_no_alarm(written, watched):
    source = f"""
        model = nn.Linear(2, 2)
        model.gain = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, x in enumerate(torch.randn(60, 2), 1):
            (model(x) * model.gain).pow(2).sum().backward()
            if step % 12 == 0:
                optimizer.step()
                with torch.no_grad():
                    {written}.sub_(0.01 * model.gain.grad)
                optimizer.zero_grad()
                model.gain.grad = None
    """
    with devices.late_answers():
        assert watched(source).kinds == []


@pytest.mark.parametrize("lead", [470, 480])
@devices.on_a_new_thread
def test_a_workers_numbers_are_not_taken_for_those_of_unrecorded_nodes(lead, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)
    source = """
        model, kept = nn.Sequential(nn.Linear(2, 2), *[nn.Tanh()] * 20), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(22):
            optimizer.zero_grad()
            kept[:] = kept[-3:] + [model(torch.ones(1, 2))]
            kept[-1].sum().backward()
            optimizer.step()
        x = torch.ones(2, requires_grad=True)
        (slope,) = torch.autograd.grad(x.exp().sin().sum(), x, create_graph=True)
        slope.sum().backward()
        slope.sum().backward()
    """
    path = support.write(tmp_path, source)
    (expected,) = support.watched(path).findings
    with devices.worker_thread(lead):
        (found,) = support.watched(path).findings
    assert (found.origin.line, found.message) == (expected.origin.line, expected.message)


@pytest.mark.parametrize("kind", updates.FAULTY)
def test_late_answers_find_a_fault_between_gradient_and_weights(kind, watched):
    for source in list(updates.FAULTY[kind].values())[:2]:
        with devices.late_answers():
            assert watched(source).kinds == [kind]


CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint

    stem, layer, chance = nn.Linear(4, 4), nn.Linear(4, 4), torch.Generator().manual_seed(0)

    def block(h):
        h = layer(h) * gate
        h = h + torch.randn(h.shape, generator={generator})
        return h.tanh()  # first saved

    for x in torch.randn(3, 2, 4):
        gate = stem(x).exp()
        checkpoint(block, stem(x).sigmoid(), use_reentrant=False).sum().backward()
"""
LEADS = [None, *range(8), 2000]
"""With a small one, both threads give the same numbers to different nodes."""


@pytest.mark.parametrize("lead", LEADS)
@devices.on_a_new_thread
def test_the_nodes_before_a_region_are_no_part_of_its_recomputation(lead, watched, line):
    with devices.worker_thread(lead):
        assert watched(CHECKPOINTED.format(generator=None)).kinds == []
    (expected,) = watched(CHECKPOINTED.format(generator="chance")).findings
    with devices.worker_thread(lead):
        (found,) = watched(CHECKPOINTED.format(generator="chance")).findings
    assert (found.origin.line, found.message) == (line("first saved"), expected.message)


SECOND_ORDER_PROGRAMS = {
    "write under a derivative": (
        ["modified-in-place"],
        """
        weight, x, direction = (nn.Parameter(torch.ones(3)) for _ in range(3))
        (slope,) = torch.autograd.grad(x * weight, x, direction, create_graph=True)
        loss = slope.sum()
        weight.data.mul_(2)
        loss.backward()
        """,
    ),
    "derivative freed twice": (
        ["shared-graph"],
        """
        x = torch.ones(3, requires_grad=True)
        for step in range(9):
            (slope,) = torch.autograd.grad((x + 1).pow(3).sum(), x, create_graph=True)
            loss = slope.sum()
            for _ in range(2 if step == 8 else 1):
                loss.backward()
        """,
    ),
}


@pytest.mark.parametrize("name", SECOND_ORDER_PROGRAMS)
@devices.on_a_new_thread
def test_a_workers_numbers_are_not_compared_with_those_of_the_calling_thread(name, watched):
    kinds, source = SECOND_ORDER_PROGRAMS[name]
    expected = watched(source)
    assert expected.kinds == kinds
    for lead in LEADS:
        with devices.worker_thread(lead):
            assert told(watched(source).findings) == told(expected.findings), lead


CLEARED_UNSEEN = {
    "through .data": """
        class ClearingSGD(torch.optim.Optimizer):
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.sub_(0.01 * parameter.grad)
                    parameter.grad.data.mul_({kept})

        layer = nn.Linear(4, 1)
        optimizer = ClearingSGD(layer.parameters(), dict())
        for x in torch.randn(20, 2, 4):
            layer(x).pow(2).mean().backward()
            optimizer.step()
    """,
    "in a flat buffer": """
        layer, flat = nn.Linear(4, 1), torch.zeros(5)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for parameter, part in zip(layer.parameters(), flat.split([4, 1])):
            parameter.grad = part.view_as(parameter).data
        for x in torch.randn(20, 2, 4):
            flat.mul_({kept})
            layer(x).pow(2).mean().backward()
            optimizer.step()
    """,
}


@pytest.mark.parametrize(("kept", "kinds"), [(0, []), (1, ["step-order"])])
@pytest.mark.parametrize("way", CLEARED_UNSEEN)
def test_whether_gradients_were_cleared_is_not_guessed_before_the_answer(way, kept, kinds, watched):
    source = CLEARED_UNSEEN[way].format(kept=kept)
    assert watched(source).kinds == kinds
    with devices.late_answers() as waits:
        assert watched(source).kinds == kinds
    assert kinds or waits == []


NOISY_FUNCTION = """
    import devices

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.noise = devices.draw_on_second_gpu(x.shape)
            return x * context.noise

        @staticmethod
        def backward(context, gradient):
            return gradient * context.noise

    print(Noisy.apply(torch.ones(3, requires_grad=True)).tolist())
"""


def test_verify_puts_back_the_generator_of_every_gpu(watched):
    with devices.two_generators():
        plain = watched(NOISY_FUNCTION)
    with devices.two_generators():
        verified = watched(NOISY_FUNCTION, verify=True)
    assert (verified.error, verified.kinds, verified.printed) == (None, [], plain.printed)


@pytest.mark.parametrize(("factor", "kinds"), [(2, []), (3, ["wrong-backward"])])
def test_verify_needs_no_float64_on_the_device(factor, kinds, watched):
    source = f"""
        import devices

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(context, gradient):
                return {factor} * gradient * context.saved_tensors[0]

        Square.apply(torch.rand(5).as_subclass(devices.WithoutFloat64).requires_grad_()).sum().backward()
    """
    outcome = watched(source, verify=True)
    assert (outcome.error, outcome.kinds) == (None, kinds)


def test_a_late_answer_never_replaces_a_newer_one():
    late, question = SimpleNamespace(value=None), device.Question()
    question.update(late)
    question.update(SimpleNamespace(value=True))
    late.value = False
    assert question.update(SimpleNamespace(value=None)) is True
