"""Which leaves train, and the layers or variables that the others belong to."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from gradsan.model.events import Cut, RequiresGrad
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.model.leaves import LeafState, Owner, Place
from gradsan.model.site import Stack

_MOST_GROUPS = 8


@dataclass
class Group:
    """The leaves of one layer or variable in which nothing trains."""

    place: Place
    """Where the program keeps the first leaf, such as `model.head.weight`."""
    depth: int
    """How many parts of that path name the group: 1 for `model.head`."""
    made: Stack = ()
    is_copy: bool = False
    """Its values were copied or loaded, or come from an earlier phase of training."""
    beside_trained: bool = False
    """Its model has parameters that do train."""
    leaves: list[LeafState] = field(default_factory=list)

    @property
    def holder(self) -> Holder:
        whole = self.place.holder
        return Holder(whole.root, whole.parts[: self.depth], whole.frame)

    @property
    def identities(self) -> set[int]:
        return {leaf.identity for leaf in self.leaves}

    @property
    def modules(self) -> list[Owner]:
        """The modules that hold the first leaf, outermost first."""
        return [owner for owner in self.place.owners if owner.kind == "module"]

    @property
    def is_module(self) -> bool:
        return self.place.owners[self.depth].kind == "module"

    @property
    def is_declared_by_user(self) -> bool:
        """Whether it is a single tensor, other than the weight or bias of a standard layer."""
        return self.depth == len(self.place.owners) - 1 and not _is_weight_or_bias(self.place)

    @property
    def has_trained(self) -> bool:
        return self.leaves[0].trained_by is not None

    @property
    def is_hidden(self) -> bool:
        """Whether it is inside a model that trains, but not among that model's parameters()."""
        if not self.beside_trained or self.has_trained:
            return False
        if self.place.is_copy or not self.leaves[0].is_parameter:
            return True
        owners = self.place.owners
        inside_model = owners[owners.index(self.modules[0]) : -1]
        return any(owner.kind != "module" for owner in inside_model)


@dataclass
class Fault:
    group: Group
    cause: Literal["idle", "not in place", "cut off", "dropped"]
    stack: Stack
    """Where the group's weights are used, or where the cause is."""
    cut: Cut | None = None
    is_inferred: bool = False


@dataclass
class Inventory:
    """All leaves that are in sight after one backward call."""

    leaves: dict[int, LeafState]
    history: History
    places: dict[int, Place] = field(default_factory=dict)
    unreached: set[int] = field(default_factory=set)
    """The leaves whose optimizer steps with no gradient for them."""
    flags: dict[int, RequiresGrad] = field(default_factory=dict)

    @cached_property
    def trained(self) -> set[int]:
        trained = set()
        for leaf in self.leaves.values():
            if not leaf.requires_grad:
                continue
            # A leaf that cannot be looked at, such as a sharded one, counts if its optimizer steps.
            is_presumed = leaf.changed is None and leaf.optimizers & self.history.stepping
            if leaf.changed or is_presumed:
                trained.add(leaf.identity)
        return trained

    @property
    def trained_size(self) -> int:
        return sum(self.leaves[leaf].size for leaf in self.trained)

    @property
    def total_size(self) -> int:
        """How many values could be trained."""
        orphans = self._orphans
        total = 0
        for identity, leaf in self.leaves.items():
            if not leaf.requires_grad or identity in orphans:
                continue
            if leaf.is_parameter or leaf.optimizers or leaf.changed:
                total += leaf.size
        return total

    @property
    def _orphans(self) -> set[int]:
        """The leaves that only an optimizer holds, which are no longer part of the model."""
        return self.unreached - self.places.keys()

    @cached_property
    def has_orphans(self) -> bool:
        """Whether an optimizer holds parameters that are no longer used, or only frozen ones."""
        if self._orphans:
            return True
        if self.trained:
            return False
        if self.unreached:
            return True
        held = [leaf for leaf in self.leaves.values() if leaf.optimizers]
        return bool(held) and not any(leaf.requires_grad for leaf in held)

    @cached_property
    def duplicate_optimizers(self) -> frozenset[int]:
        """Stepping optimizers that hold exactly the same parameters."""
        owner_sets = [leaf.optimizers & self.history.stepping for leaf in self.leaves.values()]
        for owners in owner_sets:
            if len(owners) > 1 and all(other == owners for other in owner_sets if other & owners):
                return owners
        return frozenset()

    @property
    def trains_modules(self) -> bool:
        return any(owner.kind == "module" for owner in self._owners_of_trained())

    def _owners_of_trained(self) -> list[Owner]:
        owners: list[Owner] = []
        for leaf in self.trained & self.places.keys():
            owners += self.places[leaf].owners
        return owners

    def built_at(self, optimizers: Collection[int]) -> Stack:
        """Where the newest of these optimizers was built."""
        built = self.history.optimizers.get(max(optimizers, default=-1))
        return built.stack if built else ()

    def groups(self, leaves: list[LeafState]) -> list[Group]:
        """Puts each leaf under the outermost attribute or variable in which nothing trains."""
        training = {owner.identity for owner in self._owners_of_trained()}
        groups: dict[str, Group] = {}
        for leaf in leaves:
            if leaf.identity in self.places:
                group = self._group_of(leaf, training)
                groups.setdefault(str(group.holder), group).leaves.append(leaf)
        return list(groups.values())[:_MOST_GROUPS]

    def _group_of(self, leaf: LeafState, training: set[int]) -> Group:
        place = self.places[leaf.identity]
        group = Group(place, _depth_of_group(place, training))
        made = self.history.parameters.get(leaf.identity)
        if made and leaf.is_parameter:
            group.made = made.stack
            group.is_copy = made.is_copy
        elif leaf.identity in self.flags:
            group.made = self.flags[leaf.identity].stack
        if self._is_pretrained(leaf):
            group.is_copy = True
        if group.modules:
            group.beside_trained = group.modules[0].identity in training
        return group

    def _is_pretrained(self, leaf: LeafState) -> bool:
        """Whether it trained under a loss that the program has since left behind."""
        earlier = leaf.trained_by
        if earlier is None:
            return False
        for call in self.history.calls:
            if call.step < leaf.since or call.stack != earlier.stack:
                continue
            reaches_as_many = len(call.leaves or ()) == len(earlier.leaves or ())
            if reaches_as_many or leaf.identity in self.unreached:
                return False
        return True


def _depth_of_group(place: Place, training: set[int]) -> int:
    owners = place.owners
    depth = 0
    # A plain object, such as a trainer that holds the model, is too wide a name for a group.
    while owners[depth].identity in training or owners[depth].kind == "object":
        depth += 1
    is_directly_in_model = depth == 0 and len(owners) == 2 and owners[0].kind == "module"
    if is_directly_in_model and not _is_weight_or_bias(place):
        return 1  # a parameter that the user declared goes by its own name
    return depth


def _is_weight_or_bias(place: Place) -> bool:
    return place.holder.parts[-1].label in ("weight", "bias")
