"""What to call a set of leaves."""

from collections.abc import Collection
from dataclasses import replace

from gradsan.kinds.interface import Context
from gradsan.model.holder import Holder
from gradsan.model.leaves import Place
from gradsan.model.scene import Scene
from gradsan.model.site import Stack
from gradsan.model.words import count, listing
from gradsan.source import naming


def layer_names(
    leaves: Collection[int], places: dict[int, Place] | None, near: Stack = ()
) -> list[str]:
    """A layer stands for its weight and bias. The first is spelled as the code at `near` spells it."""
    holders = [_layer(place.holder) for key, place in (places or {}).items() if key in leaves]
    names = list(dict.fromkeys(map(str, holders)))
    written = (
        [naming.as_written(holders[0], [near])]
        if holders and near and not holders[0].inside
        else []
    )
    return list(dict.fromkeys(written + names[len(written) :]))


def _layer(holder: Holder) -> Holder:
    is_standard = holder.parts and holder.parts[-1].label.split("_")[0] in ("weight", "bias")
    return (
        Holder(holder.root, holder.parts[:-1])
        if is_standard and holder.parts[-1].container == "module"
        else holder
    )


def with_names(scene: Scene, seen: Context) -> Scene:
    """For a picture. Unlike `seen.scene()`, it does not wait for the device."""
    places = seen.places({node.leaf.identity for node in scene.graph.nodes if node.leaf})
    return replace(scene, leaf_names={key: str(place.holder) for key, place in places.items()})


def phrase(names: list[str], leaves: Collection[int]) -> str:
    return listing(f"`{name}`" for name in names) or count(len(leaves), "parameter")
