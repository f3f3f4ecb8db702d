"""Telling an out-of-memory error which lines hold the memory."""

import torch

from gradsan import compat
from gradsan._torch import nodes
from gradsan.model.codec import encode
from gradsan.observe.recorder import Recorder
from gradsan.session.findings import FindingLog

_WORDS = ("can't allocate memory", "out of memory", "bad_alloc")


def explain(error: BaseException, recorder: Recorder, log: FindingLog) -> None:
    """Does nothing for any other error. The traceback keeps the graph of the failed step alive."""
    is_refused = isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)
    is_noted = any("gradsan: " in str(note) for note in getattr(error, "__notes__", ()))
    if is_noted or not (is_refused or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return
    from gradsan.observe.errors import crashes
    from gradsan.observe.graph import attribution, memory
    from gradsan.observe.heap import holders, models
    from gradsan.report import tables

    with nodes.unobserved():
        heap = holders.search(crashes.users_frames(error), holders.FULL)
        optimizers = list(recorder.optimizers.living().values())
        taken = memory.take(memory.living_graphs(), optimizers)
        found = memory.measure(taken, known := models.found(heap, attribution.seen_running(taken)))
        memory.add_training_state(
            found, known, optimizers, read_grad=recorder.sampler.threads.is_single
        )
    compat.add_note(error, tables.out_of_memory_note(found))
    log.publish("memory", memory=encode(found))
