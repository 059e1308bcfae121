"""A fast linear surrogate for Vela, so that a search compiles only the networks that it is about to train."""

from collections.abc import Callable, Sequence
from math import prod
from random import Random

import numpy as np

from nas.cost.budget import Budget
from nas.cost.cost import NPU_KERNEL, Cost, ResourceUsage, estimate_resources, summarise_usage
from nas.cost.memory import compute_live_bytes
from nas.space.graph import CONV, INPUT, Graph, Op, Shape
from nas.space.lowering import lower
from nas.space.space import Space
from nas.task import Task

_SAMPLE_COUNT = 24  # networks that Vela compiles, to fit the surrogate
_STORAGE_CHANNELS = 16  # the NPU stores channels in groups of this size
_COMPUTE_CHANNELS = 8  # and multiplies them in groups of this size

_OpGroup = tuple[str, bool]  # an operator's kind, and whether it is a convolution larger than 1x1


def create_cost_estimator(budget: Budget, space: Space, tasks: Sequence[Task]) -> Callable[[Graph], Cost]:
    """Return a function that gives the cost under `budget` of a graph from `space` with heads for `tasks`.

    For a CPU it is the exact cost model. For an NPU it is a regression on Vela's results for a sample of `space`.
    """
    if not budget.target.npu:
        return lambda graph: budget.estimate_deployed_cost(graph, tasks)
    rng = Random(0)
    samples = [
        space.get_smallest_choices(),
        space.get_largest_choices(),
        *(space.sample_any_size(rng) for _ in range(_SAMPLE_COUNT - 2)),
    ]
    graphs = list(dict.fromkeys(lower(space.build_architecture(choices), tasks) for choices in samples))
    usages = [estimate_resources(graph, budget.target) for graph in graphs]
    latency_models = _fit_latency_models(graphs, usages)
    sram_model = _fit_memory_model(graphs, [usage.sram_bytes for usage in usages])
    file_model = _fit_memory_model(graphs, [usage.file_bytes for usage in usages])

    def predict_cost(graph: Graph) -> Cost:
        """Return the regression's cost of `graph`, firmware included. Op groups absent from the sample add no time."""
        ops = [op for op in graph.ops if _get_op_group(op) in latency_models]
        latency_ms = sum(float(latency_models[_get_op_group(op)] @ _compute_latency_features(op)) for op in ops)
        features = _compute_memory_features(graph)
        sram_bytes = int(sram_model @ features)
        usage = ResourceUsage([(NPU_KERNEL, latency_ms)], sram_bytes, sram_bytes, int(file_model @ features))
        return budget.add_firmware_cost(summarise_usage(graph, budget.target, usage), graph, tasks)

    return predict_cost


def _fit_latency_models(graphs: list[Graph], usages: list[ResourceUsage]) -> dict[_OpGroup, np.ndarray]:
    """Return, by operator group, non-negative coefficients that map `_compute_latency_features` to milliseconds.

    They are fitted to the `usages` of `graphs`, with each error relative to the latency of its entire network.
    """
    rows: dict[_OpGroup, list[np.ndarray]] = {}
    for graph, usage in zip(graphs, usages, strict=True):
        total_ms = sum(usage.kernel_ms.values())
        for op, (_, latency_ms) in zip(graph.ops, usage.op_latencies, strict=True):
            row = np.array([*_compute_latency_features(op), latency_ms or 0]) / total_ms
            rows.setdefault(_get_op_group(op), []).append(row)
    return {group: _fit_non_negative(np.array(group_rows)) for group, group_rows in rows.items()}


def _fit_memory_model(graphs: list[Graph], byte_counts: list[int]) -> np.ndarray:
    """Return non-negative coefficients that map the memory features of `graphs` to `byte_counts`, by relative error."""
    features = np.array([_compute_memory_features(graph) for graph in graphs])
    return _fit_non_negative(np.c_[features / np.c_[byte_counts], np.ones(len(graphs))])


def _fit_non_negative(rows: np.ndarray) -> np.ndarray:
    """Return the non-negative least-squares coefficients that predict the last column from the others.

    `rows` is (samples, features + 1), and the result is (features,).
    """
    from scipy.optimize import nnls

    scale = rows[:, :-1].max(axis=0) + 1e-12
    return nnls(rows[:, :-1] / scale, rows[:, -1])[0] / scale


def _get_op_group(op: Op) -> _OpGroup:
    """Return the key of the latency model of `op`: its kind, and whether it is a `CONV_2D` larger than 1x1."""
    return op.kind, op.kind == CONV and op.kernel != (1, 1)


def _count_padded(shape: Shape, multiple: int = _STORAGE_CHANNELS) -> int:
    """Return the element count of `shape`, with its channels rounded up to `multiple`."""
    return prod(shape[:-1]) * -(-shape[-1] // multiple) * multiple


def _compute_latency_features(op: Op) -> tuple[int, ...]:
    """Return the regressors of the NPU latency of `op`.

    They are 1 and the counts of weights, output channels, outputs, padded outputs, padded MACs and padded inputs.
    Padding rounds the channels up to the NPU's group size.
    """
    input_shape = op.input_shapes[0]
    depth = _count_padded(input_shape[-1:], _COMPUTE_CHANNELS) if op.kind == CONV else 1
    macs = _count_padded(op.shape, _COMPUTE_CHANNELS) * prod(op.kernel) * depth
    weight_count = prod(op.weight_shape) if op.weight_shape else 0
    return 1, weight_count, op.shape[-1], prod(op.shape), _count_padded(op.shape), macs, _count_padded(input_shape)


def _compute_memory_features(graph: Graph) -> tuple[int, ...]:
    """Return the regressors of the SRAM use and the file size of `graph`.

    They are 1; the count of weighted layers, their total and largest weight counts and their total channel count; the
    largest padded input plus output, and the most live bytes, at any such layer; and the input's size.
    """
    layers = [op for op in graph.ops if op.weight_shape]
    weight_counts = [prod(op.weight_shape) for op in layers]
    channel_count = sum(op.shape[-1] for op in layers)
    max_io_bytes = max(
        _count_padded(op.shape) + _count_padded(op.input_shapes[0], 1 if INPUT in op.inputs else _STORAGE_CHANNELS)
        for op in layers
    )
    max_live_bytes = max(size for op, size in zip(graph.ops, compute_live_bytes(graph), strict=True) if op.weight_shape)
    weight_features = (len(layers), sum(weight_counts), max(weight_counts), channel_count)
    return 1, *weight_features, max_io_bytes, max_live_bytes, prod(graph.input_shape)
