"""Parses an intent's code, and the user's code that it quotes or changes, into libcst's trees.

`ast` knows where each expression is. So a name of ours is put in its place before libcst parses the text.
"""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any

import libcst as cst

from gradsan.fix.rewrite import contents, expressions, layout, modules, statements
from gradsan.fix.rewrite.contents import UnwritableError
from gradsan.fix.rewrite.layout import Lines
from gradsan.fix.rewrite.statements import Statement, Statements
from gradsan.model.intent import Quote, Span, fill
from gradsan.source import syntax
from gradsan.source.files import SourceFile

Mark = tuple[int, int, str]
"""Text that takes the place of the characters from one offset to another."""


class _Filler(cst.CSTTransformer):
    """Puts in what our names stand for."""

    def __init__(self) -> None:
        self.expressions: dict[str, cst.BaseExpression | None] = {}
        self.statements: dict[str, Statements] = {}
        self.calls: dict[str, Callable[[cst.Call], cst.Call]] = {}
        self.indent: str | None = None
        self._path: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._path.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        self._path.pop()
        match updated_node:
            case cst.Name(value=name) if new := self.expressions.get(name):
                assert isinstance(original_node, cst.Name)
                return expressions.placed(new.deep_clone(), original_node, self._path[-1])
            case cst.Decorator(decorator=cst.Name(value=name)) if name in self.expressions:
                return cst.RemoveFromParent()
            case cst.Call(func=cst.Name(value=name), args=[cst.Arg(value=cst.Call() as call)]) if (
                name in self.calls
            ):
                return self.calls[name](call).with_changes(
                    lpar=updated_node.lpar, rpar=updated_node.rpar
                )
            case cst.SimpleStatementLine(body=[cst.Expr(value=cst.Name(value=name))]) if (
                name in self.statements
            ):
                return cst.FlattenSentinel(
                    statements.with_leading(self.statements[name], updated_node.leading_lines)
                )
            case cst.IndentedBlock(indent=None):
                return updated_node.with_changes(indent=self.indent)
        return updated_node


class Reader:
    def __init__(self, source: SourceFile) -> None:
        self.source, self._filler, self._numbers = source, _Filler(), count()
        self.quoted: set[ast.AST] = set()
        self.missing: dict[str, list[ast.AST]] = {}
        """The modules that the file does not import, each with the places where new code needs it."""

    def find(self, span: Span, *, is_statement: bool) -> ast.expr | ast.stmt:
        return contents.find(self.source, span, is_statement=is_statement)

    def _name(self) -> str:
        return f"_gradsan_{next(self._numbers)}"

    def statements(self, code: str, place: ast.AST) -> Statements:
        text, self._filler.indent = fill(code, partial(self._spell, place)), None
        return list(cst.parse_module(f"pass\n{text}\n").visit(self._filler).body[1:])

    def _expression(self, code: str, place: ast.AST) -> cst.BaseExpression:
        return _value(self.statements(f"_ = {code}", place)[0])

    def _spell(self, place: ast.AST, part: Quote | str) -> str:
        if isinstance(part, str):
            if (spelled := modules.spelling(part, place)) is None:
                self.missing.setdefault(part.partition(".")[0], []).append(place)
            return spelled or part
        node, name = self.find(part.span, is_statement=part.is_statement), self._name()
        marks = self.marks(
            [(self.find(span, is_statement=False), do, code) for span, do, code in part.changes]
        )
        if isinstance(node, ast.stmt):
            self._filler.statements[name] = [self._quoted_statement(node, marks)]
        else:
            self._filler.expressions[name] = self._quoted_expression(node, marks)
        return name

    def _quoted_statement(self, node: ast.stmt, marks: list[Mark]) -> Statement:
        lines = layout.lines_around(node)
        if lines.statements == [node]:
            self.quoted.add(node)
            return self.parse(lines, marks)[0]
        return self._parse_at(
            node, self._marked(*syntax.span(node), marks)
        )  # one of several on a line

    def _quoted_expression(self, node: ast.expr, marks: list[Mark]) -> cst.BaseExpression:
        text = self._marked(*syntax.span(node), marks)
        try:
            return _value(self._parse_at(node, f"_ = {text}"))
        except (
            cst.ParserSyntaxError,
            cst.CSTValidationError,
            UnwritableError,
        ):  # it counts on brackets around it
            return _value(self._parse_at(node, f"_ = ({text})"))

    def marks(self, changes: Sequence[tuple[ast.AST, str, str]]) -> list[Mark]:
        """For expressions, each with an action and its code."""
        marks: list[Mark] = []
        for node, action, code in changes:
            (first, last), name = syntax.span(node), self._name()
            if action in ("replace", "undecorate"):
                self._filler.expressions[name] = self._expression(code, node) if code else None
                is_bracketed = self.source.text[first] == "(" and isinstance(
                    node, ast.GeneratorExp | ast.Tuple
                )
                marks.append((first, last, f"({name})" if is_bracketed else name))
                continue
            keyword, _, value = code.partition("=")
            self._filler.calls[name] = (
                partial(expressions.with_keyword, name=keyword, value=self._expression(value, node))
                if value
                else partial(expressions.without_keyword, name=keyword)
            )
            marks += [(first, first, f"{name}("), (last, last, ")")]
        marks.sort(key=lambda mark: mark[:2])
        if any(a[1] > b[0] for a, b in pairwise(marks)):
            raise UnwritableError
        return marks

    def _marked(self, first: int, last: int, marks: list[Mark]) -> str:
        parts, text = [], self.source.text
        for start, end, new in marks:
            if first <= start and end <= last and (start < last or new == ")"):
                parts += [text[first:start], new]
                first = end
        return "".join([*parts, text[first:last]])

    def parse(self, lines: Lines, marks: list[Mark]) -> Statements:
        text = self._marked(
            self.source.starts[lines.first - 1], self.source.starts[lines.last], marks
        )
        return self._parse(text, layout.indent_of(self.source, lines.statements[0].lineno))

    def _parse_at(self, node: ast.AST, text: str) -> Statement:
        """At the node's own indentation, from which that of its further lines is counted."""
        indent = layout.indent_of(self.source, syntax.statement(node).lineno)
        parsed = self._parse(indent + text, indent)
        if len(parsed) != 1:
            raise UnwritableError
        return parsed[0]

    def _parse(self, text: str, indent: str) -> Statements:
        newline = self.source.newline
        # Below another statement, comments are parsed as a statement's own and not as the file's.
        opening = (f"if _:{newline}{indent}pass" if indent else "pass") + newline
        module = cst.parse_module(opening + text + newline * (not text.endswith(("\n", "\r"))))
        self._filler.indent = module.default_indent
        body = module.visit(self._filler).body
        if indent:
            block = cst.ensure_type(cst.ensure_type(body[0], cst.If).body, cst.IndentedBlock)
            return [one for one in block.body[1:] if isinstance(one, Statement)]
        return list(body[1:])


def _value(line: Statement) -> cst.BaseExpression:
    match line:
        case cst.SimpleStatementLine(body=[cst.Assign(value=value)]):
            return value
    raise UnwritableError
