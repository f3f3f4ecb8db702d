"""Brackets and keyword arguments."""

import libcst as cst

_Gap = cst.BaseParenthesizableWhitespace
_LineBreak = cst.ParenthesizedWhitespace
_NO_SPACE = cst.SimpleWhitespace("")

# Python's operator precedence: a higher number binds more tightly.
_BARE = 0
_CONDITIONAL = 1
_COMPARISON = 5
_UNARY = 12
_ATOM = 15
_OPERATORS: dict[type, int] = {
    cst.Or: 2,
    cst.And: 3,
    cst.Not: 4,
    cst.BitOr: 6,
    cst.BitXor: 7,
    cst.BitAnd: 8,
    cst.LeftShift: 9,
    cst.RightShift: 9,
    cst.Add: 10,
    cst.Subtract: 10,
    cst.Multiply: 11,
    cst.Divide: 11,
    cst.FloorDivide: 11,
    cst.Modulo: 11,
    cst.MatrixMultiply: 11,
    cst.Power: 13,
}
_OTHERS: dict[type, int] = {
    cst.Tuple: _BARE,
    cst.Yield: _BARE,
    cst.NamedExpr: _BARE,
    cst.GeneratorExp: _BARE,
    cst.IfExp: _CONDITIONAL,
    cst.Lambda: _CONDITIONAL,
    cst.Comparison: _COMPARISON,
    cst.Await: _ATOM - 1,
    cst.Integer: _ATOM - 1,  # `1.detach()` does not parse
}


def _precedence(node: cst.CSTNode) -> int:
    if isinstance(node, cst.BinaryOperation | cst.BooleanOperation | cst.UnaryOperation):
        return _OPERATORS.get(type(node.operator), _UNARY)
    return _OTHERS.get(type(node), _ATOM)


def _required_precedence(parent: cst.CSTNode, place: cst.CSTNode) -> int:
    """The precedence that an expression needs in order to stand in a place without brackets."""
    if isinstance(parent, cst.BinaryOperation | cst.BooleanOperation):
        # `**` groups from the right, and every other operator from the left.
        tighter_side = parent.left if isinstance(parent.operator, cst.Power) else parent.right
        if place is tighter_side:
            return _precedence(parent) + 1
        return _precedence(parent)
    if isinstance(parent, cst.UnaryOperation):
        return _precedence(parent)
    if isinstance(parent, cst.Attribute | cst.Subscript | cst.Call | cst.Await):
        return _ATOM
    if isinstance(
        parent, cst.Comparison | cst.ComparisonTarget | cst.StarredElement | cst.StarredDictElement
    ):
        return _COMPARISON + 1
    if isinstance(parent, cst.IfExp | cst.CompFor | cst.CompIf):
        return _CONDITIONAL + 1
    return _CONDITIONAL


def placed(
    new: cst.BaseExpression, place: cst.BaseExpression, parent: cst.CSTNode
) -> cst.BaseExpression:
    """The expression with the brackets that it needs in a place."""
    if _brackets_break_lines(place):
        return new.with_changes(lpar=[*place.lpar, *new.lpar], rpar=[*new.rpar, *place.rpar])
    if new.lpar or _precedence(new) >= _required_precedence(parent, place):
        return new
    takes_a_bare_tuple = isinstance(parent, cst.Assign | cst.Return | cst.Index)
    if takes_a_bare_tuple and isinstance(new, cst.Tuple) and new.elements:
        return new
    return _bracketed(new)


def _brackets_break_lines(node: cst.BaseExpression) -> bool:
    gaps = [bracket.whitespace_after for bracket in node.lpar]
    gaps += [bracket.whitespace_before for bracket in node.rpar]
    return _LineBreak in map(type, gaps)


def _bracketed(node: cst.BaseExpression) -> cst.BaseExpression:
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _gap_after(argument: cst.Arg) -> _Gap:
    if isinstance(argument.comma, cst.Comma):
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _gap_before(call: cst.Call, position: int) -> _Gap:
    if position == 0:
        return call.whitespace_before_args
    return _gap_after(call.args[position - 1])


def _position(call: cst.Call, name: str) -> int | None:
    for position, argument in enumerate(call.args):
        if argument.keyword and argument.keyword.value == name:
            return position
    return None


def with_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    arguments = list(call.args)
    position = _position(call, name)
    if position is not None:
        arguments[position] = arguments[position].with_changes(value=value)
        return call.with_changes(args=arguments)
    new = cst.Arg(value, cst.Name(name), cst.AssignEqual(_NO_SPACE, _NO_SPACE))
    if not arguments:
        return call.with_changes(args=[new])

    last = arguments.pop()
    before = _gap_before(call, len(arguments))
    closing = _gap_after(last)
    gap: _Gap = cst.SimpleWhitespace(" ")
    if isinstance(before, _LineBreak) and isinstance(closing, _LineBreak):
        # There is one argument to a line, and each keeps its comment.
        gap = closing.with_changes(last_line=before.last_line)
        closing = _LineBreak(indent=closing.indent, last_line=closing.last_line)
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(_NO_SPACE, closing))
    else:
        new = new.with_changes(whitespace_after_arg=closing)
    last = last.with_changes(comma=cst.Comma(_NO_SPACE, gap), whitespace_after_arg=_NO_SPACE)
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(value=_bracketed(last.value))
    return call.with_changes(args=[*arguments, last, new])


def without_keyword(call: cst.Call, name: str) -> cst.Call:
    position = _position(call, name)
    if position is None:
        return call
    arguments = list(call.args)
    dropped = arguments.pop(position)
    is_last = position == len(arguments)
    gap = _joined(_gap_before(call, position), _gap_after(dropped), is_last=is_last)
    if position == 0:
        if not arguments and not _comments(gap):
            gap = _NO_SPACE
        return call.with_changes(args=arguments, whitespace_before_args=gap)
    previous = arguments[position - 1]
    if isinstance(dropped.comma, cst.Comma):
        previous = previous.with_changes(comma=cst.Comma(whitespace_after=gap))
    else:
        previous = previous.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=gap)
    arguments[position - 1] = previous
    return call.with_changes(args=arguments)


def _comments(gap: _Gap) -> list[cst.Comment]:
    if not isinstance(gap, _LineBreak):
        return []
    lines: list[cst.TrailingWhitespace | cst.EmptyLine] = [gap.first_line, *gap.empty_lines]
    return [line.comment for line in lines if line.comment]


def _joined(before: _Gap, after: _Gap, *, is_last: bool) -> _Gap:
    """The one gap that is left of the two around a dropped argument. No comment is lost."""
    if isinstance(before, _LineBreak) and isinstance(after, _LineBreak):
        lines = list(before.empty_lines)
        for comment in _comments(after):
            lines.append(cst.EmptyLine(whitespace=before.last_line, comment=comment))
        return before.with_changes(empty_lines=lines, last_line=after.last_line)
    if isinstance(after, _LineBreak):
        return after
    if is_last and not _comments(before):
        return after
    return before
