"""Which arguments a call that is under way was given, read from its caller's bytecode."""

import dis
from types import FrameType

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_PREFIXES = ("PRECALL", "EXTENDED_ARG")


def leaves_out(frame: FrameType, position: int, keyword: str) -> bool:
    """False if that cannot be told, as after `*arguments`."""
    code = frame.f_code
    instructions = []
    for instruction in dis.get_instructions(code):
        if instruction.offset > frame.f_lasti:
            break
        if instruction.opname not in _PREFIXES or instruction.offset == frame.f_lasti:
            instructions.append(instruction)
    call = instructions[-1]
    if call.opname not in _CALLS or call.arg is None:
        return False
    previous = instructions[-2]
    keywords = ()
    if call.opname.endswith("_KW") or previous.opname == "KW_NAMES":
        keywords = code.co_consts[previous.arg or 0]
    positional = call.arg - len(keywords)
    return keyword not in keywords and positional <= position
