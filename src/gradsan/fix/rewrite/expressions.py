"""Brackets and keyword arguments."""

import libcst as cst

_ATOM, _POWER, _UNARY, _COMPARISON, _CONDITIONAL, _BARE = 15, 13, 12, 5, 1, 0
_OPERATORS: dict[type, int] = {
    **{
        cst.Or: 2,
        cst.And: 3,
        cst.Not: 4,
        cst.BitOr: 6,
        cst.BitXor: 7,
        cst.BitAnd: 8,
        cst.Power: _POWER,
    },
    **dict.fromkeys((cst.LeftShift, cst.RightShift), 9),
    **dict.fromkeys((cst.Add, cst.Subtract), 10),
    **dict.fromkeys(
        (cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply), 11
    ),
}
_OTHERS: dict[type, int] = {
    **{cst.Comparison: _COMPARISON, cst.IfExp: _CONDITIONAL, cst.Lambda: _CONDITIONAL},
    **dict.fromkeys((cst.Await, cst.Integer), _ATOM - 1),  # `1.detach()` does not parse
    **dict.fromkeys((cst.Tuple, cst.Yield, cst.NamedExpr, cst.GeneratorExp), _BARE),
}


def _binding(node: cst.CSTNode) -> int:
    if isinstance(node, cst.BinaryOperation | cst.BooleanOperation | cst.UnaryOperation):
        return _OPERATORS.get(type(node.operator), _UNARY)
    return _OTHERS.get(type(node), _ATOM)


def _least_binding(parent: cst.CSTNode, place: cst.CSTNode) -> int:
    """What an expression needs in order to stand in a place without brackets."""
    if isinstance(parent, cst.BinaryOperation | cst.BooleanOperation):
        is_power = isinstance(parent.operator, cst.Power)
        return _binding(parent) + (parent.left is place if is_power else parent.right is place)
    if isinstance(parent, cst.UnaryOperation):
        return _binding(parent)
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
    """The expression as it must be written in a place. Brackets there stay if lines are broken inside them."""
    if any(
        isinstance(one.whitespace_after, cst.ParenthesizedWhitespace) for one in place.lpar
    ) or any(isinstance(one.whitespace_before, cst.ParenthesizedWhitespace) for one in place.rpar):
        return new.with_changes(lpar=[*place.lpar, *new.lpar], rpar=[*new.rpar, *place.rpar])
    is_assigned = (
        isinstance(parent, cst.Assign | cst.Return | cst.Index)
        and isinstance(new, cst.Tuple)
        and new.elements
    )
    if new.lpar or is_assigned or _binding(new) >= _least_binding(parent, place):
        return new
    return new.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _gap_after(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    return (
        argument.comma.whitespace_after
        if isinstance(argument.comma, cst.Comma)
        else argument.whitespace_after_arg
    )


def _position(call: cst.Call, name: str) -> int | None:
    return next(
        (i for i, one in enumerate(call.args) if one.keyword and one.keyword.value == name), None
    )


def with_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    arguments, nothing = list(call.args), cst.SimpleWhitespace("")
    if (position := _position(call, name)) is not None:
        arguments[position] = arguments[position].with_changes(value=value)
        return call.with_changes(args=arguments)
    new = cst.Arg(value, cst.Name(name), cst.AssignEqual(nothing, nothing))
    if arguments:
        last = arguments.pop()
        before, closing = (
            _gap_after(arguments[-1]) if arguments else call.whitespace_before_args,
            _gap_after(last),
        )
        gap: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
        if isinstance(before, cst.ParenthesizedWhitespace) and isinstance(
            closing, cst.ParenthesizedWhitespace
        ):
            gap = closing.with_changes(
                last_line=before.last_line
            )  # one argument to a line: each keeps its comment
            closing = cst.ParenthesizedWhitespace(
                indent=closing.indent, last_line=closing.last_line
            )
        bare = isinstance(last.value, cst.GeneratorExp) and not last.value.lpar
        given = (
            last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
            if bare
            else last.value
        )
        arguments.append(
            last.with_changes(
                value=given, comma=cst.Comma(nothing, gap), whitespace_after_arg=nothing
            )
        )
        if isinstance(last.comma, cst.Comma):
            new = new.with_changes(comma=cst.Comma(nothing, closing))
        else:
            new = new.with_changes(whitespace_after_arg=closing)
    return call.with_changes(args=[*arguments, new])


def without_keyword(call: cst.Call, name: str) -> cst.Call:
    if (position := _position(call, name)) is None:
        return call
    arguments = list(call.args)
    dropped = arguments.pop(position)
    before = _gap_after(arguments[position - 1]) if position else call.whitespace_before_args
    gap = _joined(before, _gap_after(dropped), is_last=position == len(arguments))
    if not position:
        is_empty = not arguments and not _comments(gap)
        return call.with_changes(
            args=arguments, whitespace_before_args=cst.SimpleWhitespace("") if is_empty else gap
        )
    previous = arguments[position - 1]
    if isinstance(dropped.comma, cst.Comma):
        arguments[position - 1] = previous.with_changes(comma=cst.Comma(whitespace_after=gap))
    else:
        arguments[position - 1] = previous.with_changes(
            comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=gap
        )
    return call.with_changes(args=arguments)


def _comments(gap: cst.BaseParenthesizableWhitespace) -> list[cst.Comment]:
    if not isinstance(gap, cst.ParenthesizedWhitespace):
        return []
    return list(filter(None, [gap.first_line.comment, *(line.comment for line in gap.empty_lines)]))


def _joined(
    before: cst.BaseParenthesizableWhitespace,
    after: cst.BaseParenthesizableWhitespace,
    *,
    is_last: bool,
) -> cst.BaseParenthesizableWhitespace:
    """The one gap that is left of the two around an argument."""
    if not isinstance(before, cst.ParenthesizedWhitespace):
        return after if is_last or isinstance(after, cst.ParenthesizedWhitespace) else before
    if not isinstance(after, cst.ParenthesizedWhitespace):
        return after if is_last and not _comments(before) else before
    kept = [
        cst.EmptyLine(whitespace=before.last_line, comment=comment) for comment in _comments(after)
    ]
    return before.with_changes(empty_lines=[*before.empty_lines, *kept], last_line=after.last_line)
