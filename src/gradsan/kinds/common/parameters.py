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
    """The names of the leaves, in which a layer stands for its weight and bias.

    The first name is spelled as the code at `near` spells it.
    """
    if not places:
        return []
    layers = [_layer(place.holder) for leaf, place in places.items() if leaf in leaves]
    names = list(dict.fromkeys(map(str, layers)))
    if layers and near and not layers[0].inside:
        names[0] = naming.as_written(layers[0], [near])
    return list(dict.fromkeys(names))


def _layer(holder: Holder) -> Holder:
    """`model.head` for `model.head.weight`, and `rnn` for `rnn.bias_ih_l0`."""
    if not holder.parts:
        return holder
    last = holder.parts[-1]
    if last.container == "module" and last.label.split("_")[0] in ("weight", "bias"):
        return Holder(holder.root, holder.parts[:-1])
    return holder


def with_names(scene: Scene, seen: Context) -> Scene:
    """Names the leaves for a picture. Unlike `seen.scene()`, it does not wait for the device."""
    places = seen.places({node.leaf.identity for node in scene.graph.nodes if node.leaf})
    return replace(scene, leaf_names={leaf: str(place.holder) for leaf, place in places.items()})


def phrase(names: list[str], leaves: Collection[int]) -> str:
    """The names as a list in a sentence, or the number of leaves if they have no names."""
    if not names:
        return count(len(leaves), "parameter")
    return listing(f"`{name}`" for name in names)
