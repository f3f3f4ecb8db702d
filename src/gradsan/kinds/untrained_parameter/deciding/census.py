"""Which leaves train, and the layers or variables that the others belong to."""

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
    """That of the first."""
    depth: int
    """How many parts of the way to it name the group."""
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
        return [owner for owner in self.place.owners if owner.kind == "module"]

    @property
    def has_trained(self) -> bool:
        return self.leaves[0].trained_by is not None

    @property
    def is_hidden(self) -> bool:
        """Inside a model that trains, but not among its parameters()."""
        if not self.beside_trained or self.has_trained:
            return False
        inside = self.place.owners[self.place.owners.index(self.modules[0]) : -1]
        return (
            any(owner.kind != "module" for owner in inside)
            or self.place.is_copy
            or not self.leaves[0].is_parameter
        )


@dataclass
class Fault:
    group: Group
    cause: Literal["idle", "not in place", "cut off", "dropped"]
    stack: Stack
    """Where its weights are used, or where the cause is."""
    cut: Cut | None = None
    is_inferred: bool = False


@dataclass
class Census:
    leaves: dict[int, LeafState]
    history: History
    places: dict[int, Place] = field(default_factory=dict)
    unreached: set[int] = field(default_factory=set)
    flags: dict[int, RequiresGrad] = field(default_factory=dict)

    @cached_property
    def trained(self) -> set[int]:
        """Those that cannot be looked at, as sharded ones, count if their optimizer steps."""
        stepping = self.history.stepping
        able = [leaf for leaf in self.leaves.values() if leaf.requires_grad]
        return {
            leaf.identity
            for leaf in able
            if leaf.changed or (leaf.changed is None and leaf.optimizers & stepping)
        }

    def size(self, identities: set[int]) -> int:
        return sum(self.leaves[key].size for key in identities)

    @property
    def total(self) -> int:
        orphans = (
            self.unreached - self.places.keys()
        )  # only an optimizer holds them, so they are no part of the model
        trainable = [
            leaf for key, leaf in self.leaves.items() if leaf.requires_grad and key not in orphans
        ]
        return sum(
            leaf.size for leaf in trainable if leaf.is_parameter or leaf.optimizers or leaf.changed
        )

    @cached_property
    def has_orphans(self) -> bool:
        """Whether an optimizer holds parameters that the program no longer uses, or only frozen ones."""
        held = [leaf for leaf in self.leaves.values() if leaf.optimizers]
        if held and not self.trained and not any(leaf.requires_grad for leaf in held):
            return True
        return bool(self.unreached - self.places.keys()) or (
            bool(self.unreached) and not self.trained
        )

    @cached_property
    def doubled(self) -> frozenset[int]:
        """Stepping optimizers that hold exactly the same parameters."""
        stepping = [leaf.optimizers & self.history.stepping for leaf in self.leaves.values()]
        return next(
            (
                some
                for some in stepping
                if len(some) > 1 and all(o == some or not o & some for o in stepping)
            ),
            frozenset(),
        )

    @property
    def trains_modules(self) -> bool:
        return any(
            owner.kind == "module"
            for key in self.trained & self.places.keys()
            for owner in self.places[key].owners
        )

    def optimizer(self, numbers: frozenset[int] | set[int]) -> Stack:
        """Where the last of these was built."""
        built = self.history.optimizers.get(max(numbers, default=-1))
        return built.stack if built else ()

    def is_pretrained(self, leaf: LeafState) -> bool:
        """Whether it trained under a loss that the program has since left behind."""
        earlier = leaf.trained_by
        if earlier is None:
            return False
        recent = [
            call
            for call in self.history.calls
            if call.step >= leaf.since and call.stack == earlier.stack
        ]
        if leaf.identity in self.unreached:
            return not recent
        return not any(len(call.leaves or ()) == len(earlier.leaves or ()) for call in recent)

    def groups(self, leaves: list[LeafState]) -> list[Group]:
        """Each leaf goes to the outermost attribute or variable above it in which nothing trains."""
        training = {
            owner.identity
            for key in self.trained & self.places.keys()
            for owner in self.places[key].owners
        }
        groups: dict[str, Group] = {}
        for leaf in leaves:
            if place := self.places.get(leaf.identity):
                group = self._group_of(leaf, place, training)
                group.is_copy |= self.is_pretrained(leaf)
                groups.setdefault(str(group.holder), group).leaves.append(leaf)
        return list(groups.values())[:_MOST_GROUPS]

    def _group_of(self, leaf: LeafState, place: Place, training: set[int]) -> Group:
        owners = place.owners
        # A trainer that holds the model is too wide a name for it.
        depth = next(
            i
            for i, owner in enumerate(owners)
            if owner.identity not in training and owner.kind != "object"
        )
        if depth == len(owners) - 2 == 0 and owners[0].kind == "module":
            depth += place.holder.parts[-1].label not in (
                "weight",
                "bias",
            )  # one that the user declared has its own name
        made = self.history.parameters.get(leaf.identity) if leaf.is_parameter else None
        flag = self.flags.get(leaf.identity)
        group = Group(
            place,
            depth,
            made.stack if made else flag.stack if flag else (),
            bool(made and made.is_copy),
        )
        group.beside_trained = bool(group.modules) and group.modules[0].identity in training
        return group
