"""Parses an intent's code, and the user's code that it quotes or changes, into libcst's trees.

Only `ast` knows where each expression is. So a placeholder name is put in the expression's place
before libcst parses the text, and is filled in afterwards.
"""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import libcst as cst

from gradsan.fix.rewrite import contents, expressions, layout, modules, statements
from gradsan.fix.rewrite.contents import PLACEHOLDER, UnwritableError
from gradsan.fix.rewrite.layout import Lines
from gradsan.fix.rewrite.statements import Statement, Statements
from gradsan.model.intent import Quote, Span, fill
from gradsan.source import syntax
from gradsan.source.files import SourceFile


class Mark(NamedTuple):
    """Text that takes the place of the characters from one offset to another."""

    start: int
    end: int
    text: str


class _Filler(cst.CSTTransformer):
    """Puts in what the placeholders stand for."""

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
                changed = self.calls[name](call)
                return changed.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)
            case cst.SimpleStatementLine(body=[cst.Expr(value=cst.Name(value=name))]) if (
                name in self.statements
            ):
                quoted = statements.with_leading(self.statements[name], updated_node.leading_lines)
                return cst.FlattenSentinel(quoted)
            case cst.IndentedBlock(indent=None):
                return updated_node.with_changes(indent=self.indent)
        return updated_node


class Reader:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self._filler = _Filler()
        self._numbers = count()
        self.quoted: set[ast.AST] = set()
        self.missing: dict[str, list[ast.AST]] = {}
        """The modules that the file does not import, each with the places that need it."""

    def find(self, span: Span, *, is_statement: bool) -> ast.expr | ast.stmt:
        return contents.find(self.source, span, is_statement=is_statement)

    def _placeholder(self) -> str:
        return f"{PLACEHOLDER}{next(self._numbers)}"

    def statements(self, code: str, place: ast.AST) -> Statements:
        text = fill(code, partial(self._spell, place))
        self._filler.indent = None
        return list(cst.parse_module(f"pass\n{text}\n").visit(self._filler).body[1:])

    def _expression(self, code: str, place: ast.AST) -> cst.BaseExpression:
        return _value(self.statements(f"_ = {code}", place)[0])

    def _spell(self, place: ast.AST, part: Quote | str) -> str:
        if isinstance(part, str):
            return self._spell_module(place, part)
        node = self.find(part.span, is_statement=part.is_statement)
        name = self._placeholder()
        changes = []
        for span, action, code in part.changes:
            changes.append((self.find(span, is_statement=False), action, code))
        marks = self.marks(changes)
        if isinstance(node, ast.stmt):
            self._filler.statements[name] = [self._quoted_statement(node, marks)]
        else:
            self._filler.expressions[name] = self._quoted_expression(node, marks)
        return name

    def _spell_module(self, place: ast.AST, module: str) -> str:
        if spelled := modules.spelling(module, place):
            return spelled
        self.missing.setdefault(module.partition(".")[0], []).append(place)
        return module

    def _quoted_statement(self, node: ast.stmt, marks: list[Mark]) -> Statement:
        lines = layout.lines_around(node)
        if lines.statements != [node]:  # it shares its line, so the comments are not its own
            return self._parse_at(node, self._marked(*syntax.span(node), marks))
        self.quoted.add(node)
        return self.parse(lines, marks)[0]

    def _quoted_expression(self, node: ast.expr, marks: list[Mark]) -> cst.BaseExpression:
        text = self._marked(*syntax.span(node), marks)
        try:
            return _value(self._parse_at(node, f"_ = {text}"))
        except (cst.ParserSyntaxError, cst.CSTValidationError, UnwritableError):
            # The expression is valid only inside the brackets that were around it.
            return _value(self._parse_at(node, f"_ = ({text})"))

    def marks(self, changes: Sequence[tuple[ast.AST, str, str]]) -> list[Mark]:
        """Placeholders for changes, each given as an expression, an action and its code."""
        marks: list[Mark] = []
        for node, action, code in changes:
            if action in ("replace", "undecorate"):
                marks.append(self._mark_replacement(node, code))
            else:
                marks += self._mark_keyword(node, code)
        marks.sort(key=lambda mark: (mark.start, mark.end))
        if any(a.end > b.start for a, b in pairwise(marks)):
            raise UnwritableError
        return marks

    def _mark_replacement(self, node: ast.AST, code: str) -> Mark:
        start, end = syntax.span(node)
        name = self._placeholder()
        self._filler.expressions[name] = self._expression(code, node) if code else None
        if self.source.text[start] == "(" and isinstance(node, ast.GeneratorExp | ast.Tuple):
            return Mark(start, end, f"({name})")  # for these, `ast` counts the brackets in
        return Mark(start, end, name)

    def _mark_keyword(self, call: ast.AST, code: str) -> list[Mark]:
        """Wraps a call in a placeholder's call, which sets `name=value` on it or drops `name`."""
        start, end = syntax.span(call)
        name = self._placeholder()
        keyword, _, value = code.partition("=")
        if value:
            parsed = self._expression(value, call)
            self._filler.calls[name] = partial(expressions.with_keyword, name=keyword, value=parsed)
        else:
            self._filler.calls[name] = partial(expressions.without_keyword, name=keyword)
        return [Mark(start, start, f"{name}("), Mark(end, end, ")")]

    def _marked(self, start: int, end: int, marks: list[Mark]) -> str:
        """A stretch of the file's text, with the marks that fall inside it."""
        text = self.source.text
        parts = []
        for mark in marks:
            if mark.start < start or mark.end > end:
                continue
            if mark.start < end or mark.text == ")":
                parts += [text[start : mark.start], mark.text]
                start = mark.end
        return "".join([*parts, text[start:end]])

    def parse(self, lines: Lines, marks: list[Mark]) -> Statements:
        starts = self.source.starts
        text = self._marked(starts[lines.first - 1], starts[lines.last], marks)
        return self._parse(text, layout.indent_of(self.source, lines.statements[0].lineno))

    def _parse_at(self, node: ast.AST, text: str) -> Statement:
        """Parses at the node's own indentation, from which that of its further lines counts."""
        indent = layout.indent_of(self.source, syntax.statement(node).lineno)
        parsed = self._parse(indent + text, indent)
        if len(parsed) != 1:
            raise UnwritableError
        return parsed[0]

    def _parse(self, text: str, indent: str) -> Statements:
        newline = self.source.newline
        if not text.endswith(("\n", "\r")):
            text += newline
        # Below another statement, comments are parsed as a statement's own and not as the file's.
        opening = f"if _:{newline}{indent}pass" if indent else "pass"
        module = cst.parse_module(opening + newline + text)
        self._filler.indent = module.default_indent
        body = module.visit(self._filler).body
        if not indent:
            return list(body[1:])
        block = cst.ensure_type(cst.ensure_type(body[0], cst.If).body, cst.IndentedBlock)
        return statements.body_of(block)[1:]


def _value(line: Statement) -> cst.BaseExpression:
    match line:
        case cst.SimpleStatementLine(body=[cst.Assign(value=value)]):
            return value
    raise UnwritableError
