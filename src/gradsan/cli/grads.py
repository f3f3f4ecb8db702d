"""Runs a program, and shows the gradient and the update of each layer. It waits for a GPU in the
steps it samples."""

from gradsan.cli import running


def main(arguments: list[str]) -> int:
    return running.view("grads", __doc__, arguments)
