"""The words for weights that differ between ranks."""

from gradsan.kinds.common.optimizers import updates_of
from gradsan.kinds.common.story import MOST_NAMES
from gradsan.kinds.diverged_replicas.deciding import Divergence
from gradsan.kinds.interface import Context
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.probed import Checksums
from gradsan.model.words import count, listing
from gradsan.source.excerpts import event


def describe(checksums: Checksums, names: dict[int, str], seen: Context) -> None:
    """Adds to the log what only the rank's own process knows: names, and the line that steps."""
    log = checksums.log
    pairs = zip(checksums.leaves, log.weights, strict=True)
    nameless = [(leaf, weight) for leaf, weight in pairs if not weight.name]
    unknown = {leaf for leaf, _ in nameless} - names.keys()
    if unknown:
        places = seen.places(unknown)
        for leaf in unknown:
            names[leaf] = str(places[leaf].holder) if leaf in places else ""
    for leaf, weight in nameless:
        weight.name = names[leaf]
    updates = updates_of(log.optimizer, seen.history)
    log.stepped = updates[-1].site if updates else None
    log.stepped_source = event("stepped", log.stepped).source


def finding(divergence: Divergence) -> Finding:
    last_equal, first_different = divergence.split
    names = [copies.weight.name for copies in divergence.copies if copies.weight.name]
    subject = listing(f"`{name}`" for name in names) or count(len(divergence.copies), "weight")
    checksums = divergence.copies[0].at(first_different)
    first = min(checksums)
    others = [rank for rank in checksums if checksums[rank] != checksums[first]]
    ranks = f"rank {others[0]}" if len(others) == 1 else f"ranks {listing(map(str, others))}"
    if first_different > last_equal + 1:
        when = f"one of updates {last_equal + 1} to {first_different}"
    else:
        when = f"update {first_different}"
    message = f"rank {first} and {ranks} have had different values of {subject} since {when}"
    site = divergence.log.stepped
    result = Finding("diverged-replicas", message, "warning", names[:MOST_NAMES], site, site)
    result.ranks = [first, *others]
    result.events = [Event("stepped", site, source=divergence.log.stepped_source)]
    result.evidence = "inferred"
    result.figures = {"last_equal_update": last_equal, "first_different_update": first_different}
    result.why = (
        "They began equal. The ranks must then have followed different gradients, or changed them"
        " differently."
    )
    summary = (
        "Look for code that only some ranks run between backward() and the next forward pass, for a"
        " step after no_sync(), and for a gradient that is not averaged."
    )
    result.fixes = [Fix("synchronize", summary, "All ranks then train one model.")]
    return result
