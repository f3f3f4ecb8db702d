"""Renaming variables, and adding code that never runs, change no verdict."""

import ast
import io
import random
import re
import tokenize

import pytest
import torch

import known
import support
from known import EXPECTED, IN_SUBPROCESS

MISLEADING = "teacher frozen ema target_net expert running_loss hidden history layers optimizer2 loss2 pretrained"
DEAD = [
    "{0}.load_state_dict(torch.load('old.pt'))",
    "{0} = {0}.detach()",
    "{0} = float({0}.item())",
    "{0}.requires_grad_(False).eval()",
    "{0}.append({1})",
    "{0}[0] += {1}",
    "{0}.step()",
    "{0}.backward(retain_graph=True)",
]
RESERVED = {*dir(torch.Tensor), *dir(torch.nn.Linear(1, 1)), *dir(torch.optim.SGD([torch.ones(1)])), *dir(__builtins__)}


def sample():
    """Three faulty programs of each kind, and some healthy ones."""
    chance, by_kind = random.Random(0), {}
    for name, expected in EXPECTED.items():
        if name not in IN_SUBPROCESS and not expected.get("needs") and len([*(support.CASES / name).glob("*.py")]) < 3:
            by_kind.setdefault(expected["kind"], []).append(name)
    return [
        name for kind, names in by_kind.items() for name in chance.sample(names, min(3 if kind else 15, len(names)))
    ]


def renamable(source):
    """The variables and attributes that the program sets, and that nothing looks up by name."""
    made, fixed = set(), set(RESERVED)
    for node in ast.walk(ast.parse(source)):
        owner = getattr(getattr(node, "value", None), "id", None)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            made.add(node.id)
        elif isinstance(node, ast.Attribute) and owner == "self":
            made.update([node.attr] * isinstance(node.ctx, ast.Store))
        elif isinstance(node, ast.Attribute):
            fixed.add(node.attr)
        elif isinstance(node, ast.keyword | ast.alias | ast.JoinedStr) or isinstance(getattr(node, "value", 0), str):
            fixed.update(re.findall(r"\w+", ast.unparse(node)))
    return sorted(made - fixed)


def renamed(source, chance):
    names, lines = renamable(source), source.splitlines(keepends=True)
    words = [word for word in MISLEADING.split() if word not in source] + [f"thing{i}" for i in range(len(names))]
    new = dict(zip(names, chance.sample(words[: len(names)], len(names)), strict=True))
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        if token.type == tokenize.NAME and token.string in new:
            row, line = token.start[0] - 1, lines[token.start[0] - 1]
            lines[row] = line[: token.start[1]] + new[token.string] + line[token.end[1] :]
    return "".join(lines), list(range(len(lines) + 1))


def with_dead_code(source, chance):
    """Also gives the old number of each line."""
    tree, dead = ast.parse(source), {}
    for scope in ast.walk(tree):
        for statement in scope.body if isinstance(scope, ast.Module | ast.FunctionDef | ast.For) else ():
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name | ast.Attribute):
                line = chance.choice(DEAD).format(ast.unparse(statement.targets[0]), chance.choice(renamable(source)))
                dead[statement.end_lineno] = f"{' ' * statement.col_offset}if torch.pi < 3: {line}\n"
    lines, numbers = [], [0]
    for number, line in enumerate(source.splitlines(keepends=True), 1):
        lines += [line, *filter(None, [dead.get(number)])]
        numbers += [number, *[None] * (number in dead)]
    return "".join(lines), numbers


def verdicts(outcome, numbers):
    def line(site):
        return site and numbers[site.line]

    return [(one.kind, line(one.origin), line(one.trigger), one.fixes[0].kind) for one in outcome.findings]


@pytest.mark.parametrize("name", sample())
def test_the_verdict_is_the_same(name, tmp_path):
    path, options = known.copy(name, tmp_path), known.options(name)
    source, before = path.read_text(), support.watched(path, **options)
    for change in (renamed, with_dead_code):
        changed, numbers = change(source, random.Random(name))
        assert changed != source
        after = support.watched(support.write(tmp_path, changed, f"{change.__name__}.py", prelude=""), **options)
        assert (after.printed, type(after.error)) == (before.printed, type(before.error))
        assert verdicts(after, numbers) == verdicts(before, range(len(numbers))), change.__name__
