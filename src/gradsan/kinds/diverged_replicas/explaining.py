"""The words for weights that differ between ranks."""

from gradsan.kinds.diverged_replicas.deciding import Divergence
from gradsan.kinds.interface import Context
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.probed import Checksums
from gradsan.model.words import count, listing
from gradsan.source.excerpts import event


def describe(checksums: Checksums, names: dict[int, str], seen: Context) -> None:
    """Adds what only the rank's own process knows. `names` are kept from call to call, since a search is slow."""
    log, pairs = checksums.log, list(zip(checksums.leaves, checksums.log.weights, strict=True))
    if unnamed := {leaf for leaf, weight in pairs if not weight.name and leaf not in names}:
        places = seen.places(unnamed)
        names |= {leaf: str(places[leaf].holder) if leaf in places else "" for leaf in unnamed}
    for leaf, weight in pairs:
        weight.name = weight.name or names[leaf]
    updates = reversed(seen.history.updates)
    log.stepped = next(
        (update.site for update in updates if update.optimizer == log.optimizer), None
    )
    log.stepped_source = event("stepped", log.stepped).source


def finding(found: Divergence) -> Finding:
    names = [copies.weight.name for copies in found.copies if copies.weight.name]
    subject = listing(f"`{name}`" for name in names) or count(len(found.copies), "weight")
    checksums = found.copies[0].at(found.first_different)
    first = min(checksums)
    others = [rank for rank in checksums if checksums[rank] != checksums[first]]
    ranks = f"rank {others[0]}" if len(others) == 1 else f"ranks {listing(map(str, others))}"
    when = f"update {found.first_different}"
    if found.first_different > found.last_equal + 1:
        when = f"one of updates {found.last_equal + 1} to {found.first_different}"
    message = f"rank {first} and {ranks} have had different values of {subject} since {when}"
    site = found.log.stepped
    result = Finding(
        "diverged-replicas",
        message,
        names=names[:5],
        origin=site,
        trigger=site,
        ranks=[first, *others],
    )
    result.events = [Event("stepped", site, source=found.log.stepped_source)]
    result.evidence = "inferred"
    result.figures = {
        "last_equal_update": found.last_equal,
        "first_different_update": found.first_different,
    }
    result.why = "They began equal. The ranks must then have followed different gradients, or changed them differently."
    summary = (
        "Look for code that only some ranks run between backward() and the next forward pass, for a step after"
        " no_sync(), and for a gradient that is not averaged."
    )
    result.fixes = [Fix("synchronize", summary, "All ranks then train one model.")]
    return result
