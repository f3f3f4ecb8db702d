"""How findings and tables print. gradsan.report registers each, so the data need not import it."""

from functools import singledispatch


@singledispatch
def as_text(value: object) -> str:
    return object.__repr__(value)
