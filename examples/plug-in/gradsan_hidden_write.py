"""hidden-write: a tensor is written to through .data.

Autograd does not notice such a write, so a graph that saved the tensor gives wrong gradients and no error.
"""

from collections.abc import Iterable

from gradsan.kinds import Context, Detector, Finding, Fix, Verdict, event
from gradsan.model.events import Write


class HiddenWrite(Detector):
    kind = "hidden-write"
    needs = (Write,)

    def on_event(self, write: Write, seen: Context) -> Iterable[Verdict]:
        if write.through_data and write.stack:
            yield Finding(
                self.kind,
                f"{write.op}() writes through .data, where autograd cannot see it",
                origin=write.stack[0],
                events=[event("written", write.stack[0], point=True)],
                fixes=[Fix("no-grad", "Write to the tensor itself, inside `with torch.no_grad():`.")],
            )
