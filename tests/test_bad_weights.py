"""Weights that are not finite: which loss is blamed, and what counts as a recovery."""

import pytest

from events import Run
from gradsan.kinds.nan_gradient.deciding import NonFiniteWeights, Symptoms
from gradsan.model.events import Audit, NonFiniteLoss
from gradsan.model.leaves import LeafState


@pytest.mark.parametrize(("last_sound_step", "is_blamed"), [(10, True), (200, False)])
def test_a_bad_loss_is_blamed_only_while_its_gradient_may_still_be_in_a_sum(last_sound_step, is_blamed):
    run, symptoms = Run(), Symptoms()
    call = run.backward(1, None)
    symptoms.note_bad_loss(NonFiniteLoss(call, None), {})
    audit = Audit(last_sound_step + 2, last_sound_step)
    found = symptoms.find(audit, {0: LeafState(0, is_finite=False)}, run.history, set())
    assert (found.bad_loss is call) is is_blamed


@pytest.mark.parametrize(("was_finite", "is_harm"), [(True, True), (False, False)])
def test_a_bad_loss_is_not_blamed_for_a_nan_that_a_weight_had_before(was_finite, is_harm):
    run, symptoms = Run(), Symptoms()
    bad_loss = NonFiniteLoss(run.backward(1, None), None)
    symptoms.note_bad_loss(bad_loss, {0: LeafState(0, is_finite=was_finite)})
    found = symptoms.find(Audit(2), {0: LeafState(0, is_finite=False)}, run.history, set())
    assert bool(found) is is_harm


@pytest.mark.parametrize(("cause", "is_news"), [("graph-leak main.py:3", True), ("step-order main.py:3", False)])
def test_a_nan_is_no_news_after_a_fault_that_makes_a_run_diverge(cause, is_news):
    run = Run()
    run.backward(1, None)
    diverged = LeafState(0, has_moved=True, is_finite=False)
    assert bool(Symptoms().find(Audit(2), {0: diverged}, run.history, {cause})) is is_news


@pytest.mark.parametrize(("layers_between", "advises_on_mask"), [(1, True), (30, False)])
def test_only_a_selection_near_the_op_is_taken_for_its_mask(layers_between, advises_on_mask, watched):
    source = f"""
        x = torch.zeros(2, requires_grad=True)
        y = x.sqrt()
        for layer in range({layers_between}):
            y = y.tanh()
        y[[0, 1]].sum().backward()
    """
    (finding,) = watched(source, nan=True).findings
    assert any("selection" in fix.summary for fix in finding.fixes) is advises_on_mask


@pytest.mark.parametrize(("first_seen", "has_recovered"), [(1, True), (9, False)])
def test_a_later_tensor_with_the_same_id_is_no_recovery(first_seen, has_recovered):
    symptom = NonFiniteWeights(5, None, Run().backward(1, None), leaves={0}, last_sound_step=4)
    finite = LeafState(0, since=first_seen, moved=True)
    assert Symptoms().is_over(symptom, {0: finite}) is has_recovered
