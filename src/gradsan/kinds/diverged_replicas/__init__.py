"""diverged-replicas: the copies of a weight on several ranks began equal, and no longer are.

DDP averages gradients, and never compares weights. They stay equal only if every rank does the same
to the same gradients. Otherwise each rank trains a model of its own, and the one that you save is
just one of them.

The mistake:

    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(12, 4, 2):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        if torch.distributed.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

The fix treats all ranks alike:

    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(12, 4, 2):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

Other causes are a step after a backward call under no_sync(), a learning rate that only one rank
changes, and a gradient that your own all_reduce() leaves out.

This kind needs `gradsan run`. With several machines, merge their reports with `gradsan report`.

Not reported, because the program averages the weights itself, as local SGD does:

    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(12, 4, 2):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        if torch.distributed.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        for weight in model.parameters():
            torch.distributed.all_reduce(weight.data)
            weight.data /= 2
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.finding import Finding
from gradsan.model.probed import Checksums
from gradsan.model.ranks import RankLog
from gradsan.source.suppression import is_silenced

if TYPE_CHECKING:
    from gradsan.kinds.diverged_replicas import deciding, explaining
else:
    deciding = LazyModule("gradsan.kinds.diverged_replicas.deciding")
    explaining = LazyModule("gradsan.kinds.diverged_replicas.explaining")

_CAUSES = ("unreduced-parameter", "diverged-replicas")


class DivergedReplicas(Detector):
    """No rank can decide alone. Each sends its checksums, and the launcher calls `compared`."""

    kind = "diverged-replicas"
    needs = (Checksums,)

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        """The names of the leaves, which are kept because searching for them is slow."""

    def on_event(self, event: Checksums, seen: Context) -> Iterable[Verdict]:
        explaining.describe(event, self._names, seen)
        seen.share(event.log)
        return ()


def compared(logs: list[RankLog], known: Iterable[Finding]) -> list[Finding]:
    """The findings from all ranks' logs, unless a known one says that the ranks drift apart."""
    if any(finding.kind in _CAUSES for finding in known):
        return []
    findings = map(explaining.finding, deciding.divergences(logs))
    return [finding for finding in findings if not is_silenced(finding, ())]
