"""Why `compare` has each of its margins and limits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsan
import trainings
from gradsan.cli import compare as command
from gradsan.compare import baselines, functions, procedure
from gradsan.compare.judging import origin, summaries
from gradsan.compare.judging.differences import Gap, Step
from gradsan.compare.judging.matching import Pair
from gradsan.compare.recording import op_table, tracer, updates
from gradsan.compare.recording.executions import sums_of
from gradsan.compare.recording.perturbing import Perturber
from gradsan.compare.sides import Baseline
from gradsan.model.errors import UsageError
from gradsan.model.recording import Op, Orders, SourceLine, Update
from gradsan.model.site import Site
from trainings import ScaledGradient, Training

BASE = Training(updates=1)
LATE = Training(updates=4, on_output=lambda output, update: ScaledGradient.apply(output, 1 + (update == 4)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compared(first, second, orders=None, say=lambda sentence: None):
    return procedure.compare(functions._Function(first), functions._Function(second), orders or Orders(20), say)


def summary(values):
    return sums_of([values]).read()


def test_a_difference_that_begins_after_some_updates_is_found_by_default():
    orders = command._orders(command._parser().parse_args(["old.py", "new.py"]), [])
    assert compared(BASE.but(updates=4), LATE, orders).update == 4


def test_data_that_is_rounded_otherwise_does_not_hide_a_bug():
    weight, data = torch.randn(4, 4, requires_grad=True), torch.rand(8, 4)
    found = compared(lambda: (data / 3 @ weight).sum(), lambda: (data * 0.33333 @ weight.T).sum())
    assert (found.same, found.what) == (False, "loss")


def test_weights_that_are_rounded_otherwise_do_not_hide_a_bug():
    def rescaled():
        model = trainings.mlp()
        model[0].weight.data.mul_(3).div_(3)
        return model

    assert compared(BASE, BASE.but(build=rescaled, divisor=2)).ratio == pytest.approx(0.5)


def test_other_tokens_are_other_data():
    words = nn.Embedding(50, 4)
    found = compared(lambda: words(torch.tensor([3, 9, 4])).exp(), lambda: words(torch.tensor([7, 1, 20])).exp())
    assert (found.same, found.what) == (None, "data")


def test_a_factor_is_named_though_a_little_else_differs_too():
    found = compared(BASE, BASE.but(divisor=0.25, on_output=lambda output, update: output + 0.01 * output.relu() ** 2))
    assert found.ratio == pytest.approx(4, rel=0.01)


def test_a_transformer_under_adam_needs_no_third_run():
    first = BASE.but(build=trainings.transformer, divisor=30)
    assert not gradsan.assert_same_gradients(first, first.but(reverses_batch=True)).noise_is_measured


def test_slight_noise_does_not_hide_a_rate_that_is_one_percent_off():
    class Descent(torch.optim.SGD):
        pass

    first = BASE.but(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    found = compared(first, first.but(parts=2, optimizer=lambda parameters: Descent(parameters, 0.101)))
    assert (found.same, found.what) == (False, "update")


IN_HALF_PRECISION = {
    "a slight turn, as from a flipped ReLU": ([1.0, 0.2], False),
    "a slight factor": ([1.2, 0.0], True),
    "a large turn": ([1.0, 1.0], True),
}


@pytest.mark.parametrize("name", IN_HALF_PRECISION)
def test_what_differs_once_runs_in_half_precision_have_drifted(name):
    gradient, differs = IN_HALF_PRECISION[name]
    gap = Gap(Pair("weight", "weight", starts_alike=True), [1.0, 0.0], gradient, allowed=0.1)
    step = Step(5, Update(precision=2**-7), Update(precision=2**-7), [gap], [], has_measured_noise=True)
    assert (bool(step.wide), step.is_blind) == (differs, not differs)


def test_errors_of_half_the_tolerance_that_happen_to_add_up_still_agree():
    generator = torch.Generator().manual_seed(0)
    for values, errors in torch.randn(100, 2, 64, generator=generator):
        assert summaries.agree(summary(values), summary(values * (1 + 0.005 * errors)), tolerance=0.01)


def test_a_large_result_whose_values_all_round_upwards_still_agrees():
    values = torch.linspace(1, 2, 200_000)
    assert summaries.agree(summary(values), summary(values * 1.0002), tolerance=0.01)


def test_a_residual_sum_that_dilutes_a_difference_does_not_clear_the_op_before_it():
    def trace(branch):
        place = SourceLine(Site("main.py", 1))
        inner, total = summary(branch), summary(20 + branch)
        return [
            Op("gelu", place, result=inner, first_result=inner),
            Op("add", place, operands=[0], result=total, first_result=total),
        ]

    strayed = origin.strayed_forward(trace(torch.full((8,), 1.1)), trace(torch.ones(8)), tolerance=0.01)
    assert [op.name for op in strayed] == ["gelu"]


def test_the_perturbation_is_no_mere_factor_which_a_norm_would_undo():
    weight = torch.ones(1000)
    Perturber(0.01).perturb([weight])
    assert (F.normalize(weight, dim=0) * 1000**0.5 - 1).abs().mean() > 0.005


def test_a_hint_about_very_many_uneven_parts_stays_short():
    weight, data = torch.randn(4, requires_grad=True), torch.randn(139, 4)

    def train(parts):
        for part in data.chunk(parts):
            ((part @ weight).square().mean() / parts).backward()

    hint = compared(lambda: train(1), lambda: train(70)).hints[-1]
    assert "parts of unequal size (2, 2, 2" in hint and len(hint) < 250


def test_a_rate_for_each_weight_gets_only_a_few_hints():
    def layerwise(parameters):
        return torch.optim.Adam([{"params": weight, "lr": 0.1**depth} for depth, weight in enumerate(parameters)])

    found = compared(BASE, BASE.but(optimizer=layerwise))
    assert 0 < len(found.hints) < len(found.parameters)


def reruns_for_tracing(first, second):
    said = []
    assert "ScaledGradient.apply" in compared(first, second, say=said.append).lines[0].source
    return sum("to follow its ops" in sentence for sentence in said)


def test_a_small_program_is_traced_throughout_and_need_not_run_again():
    assert reruns_for_tracing(BASE.but(updates=4), LATE) == 0


def test_many_tiny_ops_are_costly_too_and_are_traced_only_where_the_runs_differ(monkeypatch):
    monkeypatch.setattr(updates, "_CHEAP_TRACING", 200_000)
    assert reruns_for_tracing(BASE.but(updates=4), LATE) == 2


@pytest.mark.parametrize(("module", "limit"), [(tracer, "MOST_OPS"), (op_table, "_MOST_OPS")])
def test_a_pass_with_too_many_ops_keeps_no_trace_and_still_gets_its_verdict(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 3)
    recording = functions._Function(BASE).record(Orders(1), is_enough=bool)
    assert len(recording.updates[0].trace.ops) <= 1
    assert compared(BASE, BASE.but(divisor=2)).ratio == pytest.approx(0.5)


def test_a_baseline_that_is_too_large_is_neither_unpacked_nor_written(tmp_path, monkeypatch):
    path = str(tmp_path / "base.json")
    baseline = Baseline("main.py", functions._Function(BASE).record(Orders(1), is_enough=bool))
    monkeypatch.setattr(baselines, "LARGEST", baselines.save(path, baseline) + 1)
    with pytest.raises(UsageError, match="too large"):
        baselines.load(path)
    with pytest.raises(UsageError, match="give fewer --updates"):
        baselines.save(path, baseline)
