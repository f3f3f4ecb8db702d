"""Which arguments a call that is under way was given, read from its caller's bytecode."""

import dis
from types import FrameType

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")


def leaves_out(frame: FrameType, position: int, keyword: str) -> bool:
    """False if that cannot be told, as after `*arguments`."""
    code = frame.f_code
    *earlier, call = [one for one in dis.get_instructions(code) if one.offset <= frame.f_lasti]
    if call.opname not in _CALLS or call.arg is None:
        return False
    previous = next(
        one for one in reversed(earlier) if one.opname not in ("PRECALL", "EXTENDED_ARG")
    )
    has_keywords = call.opname.endswith("_KW") or previous.opname == "KW_NAMES"
    keywords = code.co_consts[previous.arg or 0] if has_keywords else ()
    return keyword not in keywords and call.arg - len(keywords) <= position
