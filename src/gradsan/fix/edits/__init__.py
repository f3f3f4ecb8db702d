"""What each fix has to change in the user's code, as intents.

`gradsan.fix.rewrite` turns the intents into syntax. A function here that finds no suitable code
returns None, or `[None]` for a list of edits. A fix with a None among its edits is not proposed.
"""
