"""The ops of one update. Each adds up its executions, so splitting a batch changes nothing."""

from collections.abc import Callable, Iterable, Mapping

from gradsan.compare.recording.executions import Execution
from gradsan.model.recording import Op, Summary, Trace

_MOST_OPS = 20_000


class OpTable:
    def __init__(self, update: int) -> None:
        self.trace = Trace()
        self._update = update
        self._indices: dict[tuple[object, ...], int] = {}
        self._samples: list[Execution] = []
        """One execution of each op."""

    def add_forward(self, losses: list[Execution | None]) -> set[int]:
        """Adds what the losses depend on, which leaves out validation and metrics.

        Returns the ids of the weights that were used.
        """
        executions = self._new_ancestors(filter(None, losses))
        executions.sort(key=lambda execution: execution.order)
        if None in losses or any(execution.result is None for execution in executions):
            self.trace.has_results = False
        weights: set[int] = set()
        seen: set[int] = set()
        for execution in executions:
            weights.update(execution.weights)
            index = self._index_of(execution)
            if index is not None:
                self._add(execution, self.trace.ops[index], is_first=index not in seen)
                seen.add(index)
        return weights

    def add_backward(self, reached: list[Execution]) -> None:
        seen: set[int] = set()
        for execution in sorted(reached, key=lambda execution: -execution.order):
            index = self._indices.get(execution.key)
            if index is None:
                continue
            op = self.trace.ops[index]
            gradient = sum((sums.read() for sums in execution.gradients), Summary())
            op.gradient = (op.gradient or Summary()) + gradient
            if index not in seen:
                op.first_gradient = (op.first_gradient or Summary()) + gradient
                seen.add(index)

    def finish(
        self, names_of: Callable[[int], list[str]], module_names: Mapping[int, str]
    ) -> Trace:
        for op, execution in zip(self.trace.ops, self._samples, strict=True):
            for weight in execution.weights:
                op.weights += names_of(weight)
            if execution.module is not None:
                op.module = module_names.get(execution.module, "")
        if not self.trace.has_results:
            self.trace.ops = [_only_data(op) for op in self.trace.ops if op.data]
        return self.trace

    def _new_ancestors(self, losses: Iterable[Execution]) -> list[Execution]:
        """The executions under the losses that this update has not counted yet.

        Those of an earlier update count again only if the graph still leads to them, as it does to
        a generator's in a GAN.
        """
        queue = [loss for loss in dict.fromkeys(losses) if loss.counted_in != self._update]
        for loss in queue:
            loss.counted_in = self._update
        for execution in queue:
            for operand in execution.operands:
                is_in_graph = execution.is_tracked and operand.is_tracked
                if not operand.counted_in or (is_in_graph and operand.counted_in != self._update):
                    operand.counted_in = self._update
                    queue.append(operand)
        return queue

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
            is_cut=execution.is_cut,
            is_custom=execution.is_custom,
            is_inside_custom=execution.is_inside_custom,
        )
        self.trace.ops.append(op)
        self._samples.append(execution)
        return self._indices.setdefault(execution.key, len(self._indices))

    def _add(self, execution: Execution, op: Op, *, is_first: bool) -> None:
        if execution.is_tracked:
            op.is_tracked = True
        for operand in execution.operands:
            index = self._indices.get(operand.key)
            if index is not None and index not in op.operands:
                op.operands.append(index)
        if execution.result:
            result = execution.result.read()
            op.result += result
            if is_first:
                op.first_result += result
        if execution.part_size is not None and is_first:
            op.part_sizes.append(float(execution.part_size))
        if execution.data:
            op.data = (op.data or Summary()) + execution.data.read()
        if execution.tokens is not None:
            counts = execution.tokens.tolist()
            if op.tokens:
                counts = [a + b for a, b in zip(op.tokens, counts, strict=True)]
            op.tokens = counts


def _only_data(op: Op) -> Op:
    return Op(op.name, op.place, op.module, data=op.data, tokens=op.tokens)
