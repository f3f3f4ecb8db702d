"""The ops of one update. Each adds up its executions, so that one batch and its parts give the same table."""

from collections.abc import Callable, Iterable, Mapping

from gradsan.compare.recording.executions import Execution
from gradsan.model.recording import Op, Summary, Trace

_MOST_OPS, _MOST_PART_SIZES = 20_000, 64


class OpTable:
    def __init__(self, update: int) -> None:
        self.trace = Trace()
        self._update = update
        self._indices: dict[tuple[object, ...], int] = {}
        self._samples: list[Execution] = []
        """One execution of each op."""

    def add_forward(self, losses: list[Execution | None]) -> set[int]:
        """Only what a loss depends on counts, which leaves out validation and metrics. Gives the weights used."""
        executions = sorted(self._new_ancestors(filter(None, losses)), key=lambda one: one.order)
        self.trace.has_results &= all(losses) and all(one.result for one in executions)
        seen: set[int] = set()
        for execution in executions:
            if (index := self._index_of(execution)) is not None:
                self._add(execution, self.trace.ops[index], is_first=index not in seen)
                seen.add(index)
        return {weight for execution in executions for weight in execution.weights}

    def add_backward(self, reached: list[Execution]) -> None:
        seen: set[int] = set()
        for execution in sorted(reached, key=lambda one: -one.order):
            if (index := self._indices.get(execution.key)) is None:
                continue
            op = self.trace.ops[index]
            gradient = sum((one.read() for one in execution.gradients), Summary())
            op.gradient = (op.gradient or Summary()) + gradient
            if index not in seen:
                op.first_gradient = (op.first_gradient or Summary()) + gradient
                seen.add(index)

    def finish(
        self, names_of: Callable[[int], list[str]], module_names: Mapping[int, str]
    ) -> Trace:
        for op, execution in zip(self.trace.ops, self._samples, strict=True):
            op.weights = [name for weight in execution.weights for name in names_of(weight)]
            op.module = module_names.get(execution.module or 0, "")
        if not self.trace.has_results:
            taking_data = [op for op in self.trace.ops if op.data]
            self.trace.ops = [
                Op(op.name, op.place, op.module, data=op.data, tokens=op.tokens)
                for op in taking_data
            ]
        return self.trace

    def _new_ancestors(self, losses: Iterable[Execution]) -> list[Execution]:
        """Those of an earlier update count again only if the graph still leads there, as a generator's do in a GAN."""
        found = [loss for loss in dict.fromkeys(losses) if loss.counted_in != self._update]
        for loss in found:
            loss.counted_in = self._update
        for execution in found:
            for operand in execution.operands:
                is_in_graph = execution.is_tracked and operand.is_tracked
                if not operand.counted_in or (is_in_graph and operand.counted_in != self._update):
                    operand.counted_in = self._update
                    found.append(operand)
        return found

    def _index_of(self, execution: Execution) -> int | None:
        if execution.key in self._indices:
            return self._indices[execution.key]
        if len(self._indices) >= _MOST_OPS:
            self.trace.has_results = False
            return None
        op = Op(
            execution.name,
            execution.place,
            is_scalar=execution.is_scalar,
            is_tracked=execution.is_tracked,
        )
        op.is_cut = execution.is_cut
        op.is_custom = execution.is_custom
        op.is_inside_custom = execution.is_inside_custom
        self.trace.ops.append(op)
        self._samples.append(execution)
        return self._indices.setdefault(execution.key, len(self._indices))

    def _add(self, execution: Execution, op: Op, *, is_first: bool) -> None:
        op.is_tracked |= execution.is_tracked
        for operand in execution.operands:
            index = self._indices.get(operand.key)
            if index is not None and index not in op.operands:
                op.operands.append(index)
        if execution.result:
            result = execution.result.read()
            op.result += result
            if is_first:
                op.first_result += result
        if execution.part_size is not None and is_first and len(op.part_sizes) < _MOST_PART_SIZES:
            op.part_sizes.append(float(execution.part_size))
        if execution.data:
            op.data = (op.data or Summary()) + execution.data.read()
        if execution.tokens is not None:
            counts = execution.tokens.tolist()
            op.tokens = (
                [a + b for a, b in zip(op.tokens, counts, strict=True)] if op.tokens else counts
            )
