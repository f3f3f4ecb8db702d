"""Where one step ends and the next begins, on lists of events."""

import pytest

from gradsan.model.site import Site
from gradsan.observe.steps import StepCounter


def steps_of(events, optimizers):
    """`a` is a backward() at line a, and `ha` one in the helper h called from a. `a?` is a grad().

    A digit is a step of that optimizer, and `+` builds another.
    """
    counter, living, steps = StepCounter(), list(range(optimizers)), ""
    for event in events.split():
        if event == "+":
            living.append(len(living))
        elif event.isdigit():
            counter.note_update(int(event))
        else:
            stack = tuple(Site("main.py", ord(line)) for line in event.rstrip("?"))
            steps += str(counter.step_of(stack, not event.endswith("?"), living))
    return steps


RUNS = {
    "a loop": ("a 0 a 0 a 0", 1, "123"),
    "a loop without an optimizer": ("a a a", 0, "123"),
    "two losses": ("a b 0 a b 0", 1, "1122"),
    "two losses, each with an update": ("a 0 b 0 a 0 b 0", 1, "1122"),
    "two optimizers": ("a 0 b 1 a 0 b 1", 2, "1122"),
    "two optimizers and one helper": ("ha 0 hb 1 ha 0 hb 1", 2, "1122"),
    "steps called by hand": ("ha 0 hb 0 hc 0", 1, "123"),
    "steps of two optimizers called by hand": ("ga 0 ha 1 gb 0 hb 1", 2, "1122"),
    "a helper with no update between": ("ha hb 0 ha hb 0", 1, "1122"),
    "a second loop": ("a 0 a 0 b 0 b 0", 1, "1234"),
    "a second loop with a new optimizer": ("a 0 a 0 + b 1 b 1", 1, "1234"),
    "two loops in turn": ("a 0 a 0 b 0 b 0 a 0 a 0 b 0", 1, "1234567"),
    "a generator that waits for its critic": ("a 0 a 0 b 1 a 0 a 0 b 1", 2, "122344"),
    "a call that joins before the update": ("a 0 a 0 a b 0 a b 0", 1, "123344"),
    "a call that joins a loop without an optimizer": ("a a a b a b", 0, "123344"),
    "an inner loop of grad()": ("a? a? b 0 a? a? b 0", 1, "111222"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_steps_of_the_calls(name):
    events, optimizers, steps = RUNS[name]
    assert steps_of(events, optimizers) == steps


def test_a_cell_without_a_backward_call_is_no_step():
    counter = StepCounter()
    counter.start_next()
    assert counter.step_of((), True, []) == 1
