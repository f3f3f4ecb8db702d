"""The audit does not take a weight that waits for its turn for one that has stopped."""

import pytest

import gradsan
import support
from gradsan.session import current


def counts_after(source, tmp_path):
    with gradsan.watch(trace=True):
        session = current.session()
        assert support.execute(support.write(tmp_path, source))[0] is None
        return session._outcomes.count(), session._outcomes.auditor.records.by_identity.values()


TURNS = """
    layers = [nn.Linear(2, 1), nn.Linear(2, 1)]
    optimizers = [torch.optim.SGD(layer.parameters(), lr={rate}) for layer in layers]
    for step in range({steps}):
        turn = step // {turn} % 2
        layers[turn](torch.randn(2)).pow(2).backward()
        optimizers[turn].step()
        optimizers[turn].zero_grad()
"""


def test_weights_that_wait_for_their_turn_have_not_stopped(tmp_path):
    weights, _ = counts_after(TURNS.format(rate=0.1, steps=70, turn=35), tmp_path)
    assert (weights.trained, weights.stopped) == (4, 0)


def test_a_short_turn_does_not_make_a_weight_prove_itself_again(tmp_path):
    _, records = counts_after(TURNS.format(rate=0.1, steps=8, turn=2), tmp_path)
    assert [record.trained_by for record in records] == [None] * 4


@pytest.mark.parametrize(("steps", "since"), [(2, None), (4, 1)])
def test_one_update_that_moves_nothing_is_no_standstill(steps, since, tmp_path):
    weights, _ = counts_after(TURNS.format(rate=0.0, steps=steps, turn=9), tmp_path)
    assert weights.still_since == since
