"""The operands of the instruction that a frame is running.

Python does not show a running frame's stack of values. So the loads of names, attributes and items
that lead up to the instruction are replayed, without running any of the program's code.
"""

import dis
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

from gradsan.observe.heap import members

_LOADS_A_NAME = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_DOES_NOTHING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_MOST_INSTRUCTIONS = 32
"""Enough for one operand. Replaying a long script from its start would be slow."""
_MOST_ITEMS = 1000


def owner_of_attribute(frame: FrameType, name: str) -> object:
    """The value of `x` while the frame runs `x.name` or `getattr(x, "name")`, or else None."""
    instructions = dis.get_instructions(frame.f_code)
    *earlier, running = takewhile(
        lambda instruction: instruction.offset <= frame.f_lasti, instructions
    )
    if running.is_jump_target:
        return None
    variables = frame.f_globals | members.frame_variables(frame)
    stack: list[object] = []
    for instruction in earlier[-_MOST_INSTRUCTIONS:]:
        if instruction.is_jump_target:
            stack.clear()
        _replay(instruction, stack, variables)
    attribute = running.argval if running.opname == "LOAD_ATTR" else _pop(stack)
    return _pop(stack) if type(attribute) is str and attribute == name else None


def _replay(instruction: dis.Instruction, stack: list[object], variables: dict[str, Any]) -> None:
    op = instruction.opname
    argument = instruction.argval
    if op.startswith(_LOADS_A_NAME) or op == "STORE_FAST_LOAD_FAST":
        stack.extend(map(variables.get, names_in(instruction)))
    elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
        stack.append(argument)
    elif op == "LOAD_ATTR":
        stack.append(_member(_pop(stack), argument))
    elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]"):
        key = _pop(stack)
        stack.append(_member(_pop(stack), key))
    elif op not in _DOES_NOTHING:
        stack.clear()


def names_in(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Since Python 3.13, one instruction may load two variables."""
    argument = instruction.argval
    return argument if type(argument) is tuple else (argument,)


def _pop(stack: list[object]) -> object:
    return stack.pop() if stack else None


def _member(owner: object, label: object) -> object:
    if type(label) not in (str, int) or members.is_a(owner, torch.Tensor):
        return None
    if isinstance(label, int) and label < 0:
        label += members.length(owner)
    for _, name, item in members.members(owner, _MOST_ITEMS):
        if type(name) is type(label) and name == label:
            return item
    return None
