"""wrong-mode, told as plain data."""

from events import Run, Seen
from gradsan.kinds import registry
from gradsan.model.probed import CallInEvalMode, EvalMode


def test_a_call_of_eval_from_no_line_of_the_user_is_not_judged():
    """As from a library's own thread."""
    run = Run()
    call = run.backward(2, run.op("Mm", 1, run.leaf()))
    mode = EvalMode((), 1, call.leaves, frozenset(), was_uniform=True, validated=call.leaves)
    detector = registry.load("wrong-mode")()
    assert list(detector.on_event(CallInEvalMode(call, mode, ["Dropout"]), Seen(run.history))) == []
