"""Telling an out-of-memory error which lines hold the memory."""

import torch

from gradsan import compat
from gradsan._torch import nodes
from gradsan.model.codec import encode
from gradsan.observe.recorder import Recorder
from gradsan.session.findings import FindingLog

_WORDS = ("can't allocate memory", "out of memory", "bad_alloc")


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)


def explain(error: BaseException, recorder: Recorder, log: FindingLog) -> None:
    """Does nothing for any other error. The traceback keeps the graph of the failed step alive."""
    is_noted = any("gradsan: " in str(note) for note in getattr(error, "__notes__", ()))
    if is_noted or not _is_out_of_memory(error):
        return
    from gradsan.observe.errors import crashes
    from gradsan.observe.graph import attribution, memory
    from gradsan.observe.heap import holders, models
    from gradsan.report import tables

    with nodes.unobserved():
        heap = holders.search(crashes.users_frames(error), holders.FULL)
        optimizers = list(recorder.optimizers.living().values())
        taken = memory.take(memory.living_graphs(), optimizers)
        known_models = models.found(heap, attribution.seen_running(taken))
        measured = memory.measure(taken, known_models)
        may_read_grad = recorder.sampler.threads.is_single
        memory.add_training_state(measured, known_models, optimizers, read_grad=may_read_grad)
    compat.add_note(error, tables.out_of_memory_note(measured))
    log.publish("memory", memory=encode(measured))
