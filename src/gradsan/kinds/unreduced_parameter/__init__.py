"""unreduced-parameter: a gradient cannot be averaged between the processes that train together.

DistributedDataParallel (DDP) trains in several processes, called ranks. It averages, or "reduces",
each parameter's gradient over them, exactly once in each step. If a parameter gets no gradient on
some rank, the other ranks wait for it, and the next forward pass raises "Expected to have finished
reduction".

The mistake:

    net = nn.Linear(2, 1)
    net.spare = nn.Linear(2, 1)
    model = nn.parallel.DistributedDataParallel(net)
    for x in torch.randn(3, 4, 2):
        model(x).sum().backward()

If the layer is skipped on purpose in some steps, pass find_unused_parameters=True to DDP. If it is
never used, remove it, or freeze it before the model is wrapped:

    net = nn.Linear(2, 1)
    net.spare = nn.Linear(2, 1).requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(net)
    for x in torch.randn(3, 4, 2):
        model(x).sum().backward()

If the error says "marked as ready twice", a checkpoint() is around weights that are used twice in a
step. Pass use_reentrant=False to it. Training through `model.module` raises no error, but the ranks
then never average their gradients. Neither do they if you convert the model after wrapping it, as
with `.cpu()` and back: DDP's hooks stay with the old form of each weight.

Not reported, because DDP was told to look for such parameters in each step:

    net = nn.Linear(2, 1)
    net.spare = nn.Linear(2, 1)
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    for x in torch.randn(3, 4, 2):
        model(x).sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.unreduced_parameter.deciding import Bypass, Bypasses, Conversions
from gradsan.model.events import Call, Cut, Replica
from gradsan.model.failures import ReadyTwice, Unreduced
from gradsan.model.probed import Converted

if TYPE_CHECKING:
    from gradsan.kinds.unreduced_parameter import explaining
else:
    explaining = LazyModule("gradsan.kinds.unreduced_parameter.explaining")


class UnreducedParameter(Detector):
    kind = "unreduced-parameter"
    needs = (Replica, Unreduced, ReadyTwice, Cut, Converted)

    def __init__(self) -> None:
        self._bypasses = Bypasses()
        self._conversions = Conversions()

    def on_error(self, failure: Unreduced | ReadyTwice, seen: Context) -> Iterable[Verdict]:
        if isinstance(failure, ReadyTwice):
            yield explaining.ready_twice(failure)
        elif failure.leaves:
            yield explaining.waiting(failure, seen.history)

    def on_event(self, event: object, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, Converted) and self._conversions.note(event):
            seen.walk_in(seen.history.step + 1)
        return ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        for converted in self._conversions.trained_by(call, seen):
            unless = Bypass(converted.replica, call, converted.leaves).is_averaged_by_hand
            yield Provisional(explaining.converted(converted, call), likely=True, unless=unless)
        for bypass in self._bypasses.find(call, seen):
            yield Provisional(explaining.bypassed(bypass), unless=bypass.is_disproved)
