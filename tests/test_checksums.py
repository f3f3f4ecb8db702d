"""The checksums of two ranks, which this process plays one after the other."""

import textwrap

import pytest
import spies
import torch

from gradsan.kinds.diverged_replicas import deciding
from gradsan.model.probed import Checksums
from gradsan.model.ranks import RankLog, Sample, SharedWeight

SETUP = """
rank = torch.distributed.get_rank()
def train(weights, steps, parts_after=None, after_step=lambda: None):
    optimizer = torch.optim.SGD(weights, lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        factor = 1 + rank / 3 * (parts_after is not None and step >= parts_after)
        (factor * torch.cat(weights).sin().sum()).backward()
        optimizer.step()
        after_step()
"""


@pytest.fixture
def logs_of(watched, one_rank, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)

    def log_of(source, rank):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        with spies.emitted(Checksums) as events:
            assert watched(SETUP + textwrap.dedent(source)).error is None
        for event in events[1:]:
            events[0].log.extend(event.log)
        return events[0].log if events else None

    return lambda source: [log_of(source, 0), log_of(source, 1)]


def test_the_update_at_which_the_ranks_part_is_named(logs_of):
    (found,) = deciding.divergences(logs_of("train([nn.Parameter(torch.randn(3))], 20, parts_after=3)"))
    assert found.split == (3, 4)


def test_of_very_many_weights_a_sample_is_compared_and_none_agrees_by_chance(logs_of):
    logs = logs_of("train([nn.Parameter(torch.randn(3)) for _ in range(600)], 10, 3)")
    (found,) = deciding.divergences(logs)
    assert len(logs[0].weights) <= 300
    assert [copies.split for copies in found.copies] == [(3, 4)] * len(logs[0].weights)


def test_a_late_parting_is_found_before_the_run_ends(logs_of):
    (found,) = deciding.divergences(logs_of("train([nn.Parameter(torch.randn(3))], 950, parts_after=600)"))
    assert found.split.last_equal < 600 < found.split.first_different


CORRECT = {
    "statistics that each rank keeps in a frozen parameter": """
        mean = nn.Parameter(torch.randn(3), requires_grad=False)
        train([nn.Parameter(torch.randn(3)), mean], 20, after_step=lambda: mean.add_(rank + 1))
    """,
    "a single number that is trained, and a loss that is summed for logging": """
        train([nn.Parameter(torch.ones(1))], 20, after_step=lambda: torch.distributed.all_reduce(torch.ones(())))
    """,
    "weights that are averaged now and then": """
        weight = nn.Parameter(torch.randn(3))
        train([weight], 20, parts_after=3, after_step=lambda: torch.distributed.all_reduce(weight.data))
    """,
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_is_left_alone(name, logs_of):
    assert list(deciding.divergences(logs_of(CORRECT[name]))) == []


def test_no_hook_is_added_while_another_thread_may_be_in_a_step(logs_of):
    logs_of("""
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier
        from torch.optim.optimizer import register_optimizer_step_pre_hook as register
        weight, meeting = nn.Parameter(torch.ones(3)), Barrier(2, timeout=60)
        def pause(*step):
            meeting.wait(), meeting.wait()
        def work():
            weight.sin()
            torch.optim.SGD([weight], lr=0.1).step()
        with register(pause), register(lambda *step: None), ThreadPoolExecutor(1) as thread:
            stepping = thread.submit(work)
            meeting.wait()
            weight.cos().sum().backward()
            meeting.wait()
            stepping.result()
    """)


def test_the_log_of_a_long_run_stays_short_and_keeps_its_first_updates():
    def log(rank, updates):
        return RankLog(rank, 2, 0, [SharedWeight("weight")], [Sample(updates, [updates + rank * (updates > 3)])])

    logs = [log(0, 0), log(1, 0)]
    for updates in range(1, 1000):
        for rank in (0, 1):
            logs[rank].extend(log(rank, updates))
    (found,) = deciding.divergences(logs)
    assert len(logs[0].samples) < 100
    assert found.split == (3, 4)
