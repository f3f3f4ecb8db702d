"""What is decided about several ranks, told as plain data."""

import pytest

from events import Run, Seen, at, standing
from gradsan.kinds import diverged_replicas, registry
from gradsan.model.events import Replica, Use
from gradsan.model.finding import Finding
from gradsan.model.leaves import LeafState
from gradsan.model.ranks import RankLog, Sample, SharedWeight


def log(rank, checksums, **options):
    """Each letter stands for the weight's values after one more update."""
    samples = [Sample(updates, [ord(letter)]) for updates, letter in enumerate(checksums)]
    return RankLog(rank, 2, 0, [SharedWeight("0", "weight", group=[0, 1])], samples, **options)


PARTED = [log(0, "abcdef"), log(1, "abCDEF")]
NOT_PARTED = {
    "the last updates differ, as when one rank has more batches": [log(0, "abcdef"), log(1, "abcdEF")],
    "they come together again": [log(0, "abcdef"), log(1, "aBCDeF")],
    "the logs are of two jobs": [*PARTED, log(0, "abCDEF"), log(1, "abcdef")],
    "the program exchanges weights itself": [log(0, "abcdef"), log(1, "abCDEF", exchanges_weights=True)],
}


@pytest.mark.parametrize("name", NOT_PARTED)
def test_ranks_may_differ(name):
    assert diverged_replicas.compared(NOT_PARTED[name], []) == []


@pytest.mark.parametrize(("known", "found"), [("graph-leak", 1), ("unreduced-parameter", 0), ("diverged-replicas", 0)])
def test_ranks_that_have_parted_are_reported_unless_a_finding_says_so_already(known, found):
    assert len(diverged_replicas.compared(PARTED, [Finding(known, "")])) == found


def train_through_the_module(steps=4, ranks=2, was_called=False, traced=True):
    """Gives the wrapper, and the verdicts."""
    run, detector, verdicts = Run(), registry.load("unreduced-parameter")(), []
    weight = run.leaf()
    replica = Replica(0, at(1), {weight.index: "weight"}, 0, ranks, was_called=was_called)
    replica.uses[weight.index] = Use(at(2), frozenset({weight.index}))
    replica.entries[weight.index] = at(2)
    run.history.replicas.append(replica)
    run.history.stepping.add(0)
    states = {weight.index: LeafState(weight.index, optimizers=frozenset({0}))}
    for _ in range(steps):
        scene = run.begin(3, run.op("Mm", 2, weight), traced=traced)
        verdicts += detector.after_backward(run.finish(scene), Seen.of(scene, states=states))
        run.next_step()
    return replica, verdicts


NO_BYPASS = {
    "a single trial call": {"steps": 1},
    "a single rank": {"ranks": 1},
    "the wrapper has run": {"was_called": True},
    "only a trace shows whether the wrapper runs": {"traced": False},
}


@pytest.mark.parametrize("name", NO_BYPASS)
def test_the_wrapper_is_not_suspected_of_being_bypassed(name):
    _, verdicts = train_through_the_module(**NO_BYPASS[name])
    assert verdicts == []


def test_a_bypass_is_suspected_once_and_until_the_wrapper_runs():
    replica, verdicts = train_through_the_module()
    assert len(standing(verdicts)) == len(verdicts) == 1
    replica.was_called = True
    assert standing(verdicts) == []
