"""Predicts a graph's memory use: the TFLite Micro tensor arena, and the size of the `.tflite` file.

The arena's head holds the planned activations and scratch buffers, and its tail holds persistent data. The host
interpreter has wider pointers, and a Cortex-M has CMSIS-NN's scratch buffers; the predicted arena suffices for both.
"""

from itertools import chain
from math import prod
from operator import itemgetter
from typing import NamedTuple

from nas.space.graph import (
    ADD,
    CONV,
    DEPTHWISE,
    ETHOS_U,
    FULLY_CONNECTED,
    HARD_SWISH,
    INPUT,
    MAX_POOL,
    MUL,
    POOL,
    RESHAPE,
    WEIGHTED_KINDS,
    Graph,
    Op,
)

_Buffer = tuple[int, int, int]  # its size in bytes, and the first and last step that use it; op n runs at step n + 1

# Measured on the 64-bit interpreter: an operator's persistent bytes, and the tensors that it adds, including constants.
_OP_OVERHEADS = {
    CONV: (244, 3),
    DEPTHWISE: (244, 3),
    FULLY_CONNECTED: (248, 3),
    POOL: (160, 1),
    MAX_POOL: (160, 1),
    ADD: (160, 1),
    MUL: (140, 1),
    HARD_SWISH: (120, 1),
    RESHAPE: (148, 2),
    "PAD": (176, 2),
    "MEAN": (186, 2),
    "SOFTMAX": (172, 1),
    "LOGISTIC": (104, 1),
    ETHOS_U: (1024, 6),  # not measured: an estimate for its base addresses and Vela's five tensors
}
_DEFAULT_OP_OVERHEAD = (256, 3)
_INTERPRETER_BYTES = 640
_OUTPUT_BYTES = 112
_MARGIN_BYTES = 512  # for aligning the arena, and for structures that grow between releases
_NODE_SAVING_BYTES = 32  # per operator, with 32-bit pointers
_TENSOR_SAVING_BYTES = 12  # per tensor, with 32-bit pointers
_HELIUM_CHANNEL_BLOCK = 124

# The flatbuffer's tables and padding, measured on exported files.
_MODEL_BYTES = 630
_WEIGHTED_OP_BYTES = 299
_OTHER_OP_BYTES = 119
_SIGNATURE_BYTES = 90
_TASK_BYTES = 8  # excluding the task's name, which the signature and the tensor both store
_CHANNEL_BYTES = 12  # a bias, a weight scale and a bias scale
ZERO_POINT_BYTES = 8  # per channel of each distinct width, because layers share their zero-point vectors


class ArenaSizes(NamedTuple):
    """Arena sizes in bytes, for the 64-bit `host` with reference kernels and for a Cortex-M `device` with CMSIS-NN."""

    host: int
    device: int


def estimate_file_bytes(graph: Graph) -> int:
    """Estimate the bytes of the `.tflite` file of `graph`: its weights, quantisation parameters, names and tables."""
    total = _MODEL_BYTES
    if graph.tasks:
        total += _SIGNATURE_BYTES + sum(_TASK_BYTES + 2 * len(task.encode()) for task in graph.tasks)
    for op in graph.ops:
        if shape := op.weight_shape:
            total += prod(shape) + _CHANNEL_BYTES * shape[0] + _WEIGHTED_OP_BYTES + len(op.name)
        else:
            total += _OTHER_OP_BYTES + len(op.name)
    return total + ZERO_POINT_BYTES * sum({op.shape[-1] for op in graph.ops if op.kind in WEIGHTED_KINDS})


def estimate_arena_bytes(graph: Graph, *, helium: bool = True) -> int:
    """Return the larger of the tensor arena sizes, in bytes, that `graph` needs on the 64-bit host and on a Cortex-M.

    With `helium`, the Cortex-M's size includes the larger buffers of the kernels for Arm's vector extension.
    """
    return max(estimate_arena_sizes(graph, helium=helium))


def estimate_arena_sizes(graph: Graph, *, helium: bool = True) -> ArenaSizes:
    """Return the tensor arena bytes that `graph` needs on the 64-bit host and on a Cortex-M device.

    With `helium`, the device's size includes the larger buffers of the kernels for Arm's vector extension.
    """
    activations = _list_activations(graph)
    common_scratch, cmsis_scratch = _list_scratch_buffers(graph, helium)
    tail_bytes, tensor_count, max_width = _estimate_tail(graph)

    def estimate_head(scratch: list[_Buffer]) -> int:
        """Return the bytes of the arena's head: the planned activations and `scratch`, or the setup data if larger.

        Each buffer in `scratch` is (bytes, first step, last step).
        """
        # Before the plan exists, the head holds the widest layer's quantisation, and then the planner's tables.
        setup_bytes = max(12 * max_width + 704, 32 * tensor_count + 40 * len(activations) + 88 * len(scratch))
        return max(setup_bytes, _plan_buffers(activations + scratch, len(graph.ops)))

    device_tail_bytes = tail_bytes - _NODE_SAVING_BYTES * len(graph.ops) - _TENSOR_SAVING_BYTES * tensor_count
    if helium:  # its fully connected kernel stores the sum of each row of weights
        device_tail_bytes += sum([_align_size(4 * op.shape[-1]) for op in graph.ops if op.kind == FULLY_CONNECTED])
    return ArenaSizes(
        host=_align_size(estimate_head(common_scratch) + tail_bytes),
        device=_align_size(estimate_head(common_scratch + cmsis_scratch) + device_tail_bytes),
    )


def estimate_unplanned_bytes(graph: Graph, *, helium: bool) -> int:
    """Return the arena bytes that `graph` needs beyond a compiler's memory plan, on a core with or without `helium`.

    They are the interpreter's persistent data plus the largest scratch buffer, rounded up to a multiple of 16.
    """
    common_scratch, cmsis_scratch = _list_scratch_buffers(graph, helium)
    scratch_bytes = max((size for size, _, _ in common_scratch + cmsis_scratch), default=0)
    return _align_size(_estimate_tail(graph)[0] + scratch_bytes)


def compute_live_bytes(graph: Graph) -> list[int]:
    """Return, for each operator of `graph`, the bytes of the activations that are live while it runs, each aligned."""
    live_bytes = [0] * (len(graph.ops) + 1)
    for size, first_step, last_step in _list_activations(graph):
        for step in range(first_step, last_step + 1):
            live_bytes[step] += size
    return live_bytes[1:]


def _align_size(size: int) -> int:
    """Round `size` up to a multiple of 16 bytes, the arena's alignment."""
    return (size + 15) & -16


def _list_activations(graph: Graph) -> list[_Buffer]:
    """Return (aligned bytes, first step, last step) for the input and then for each operator's output.

    Step 0 is the input, and operator n runs at step n + 1. The outputs of `graph` are live until the last step.
    """
    names = [INPUT, *[op.name for op in graph.ops]]
    sizes = graph.tensor_bytes or [prod(graph.input_shape), *[prod(op.shape) for op in graph.ops]]
    last_steps = {name: step for step, op in enumerate(graph.ops, 1) for name in op.inputs}
    last_steps |= dict.fromkeys(graph.outputs, len(graph.ops))
    return [(_align_size(sizes[step]), step, last_steps.get(name, step)) for step, name in enumerate(names)]


def _estimate_tail(graph: Graph) -> tuple[int, int, int]:
    """Return the host's persistent bytes, the tensor count, and the largest output channel count of a layer."""
    tail_bytes = _INTERPRETER_BYTES + _OUTPUT_BYTES * len(graph.outputs) + _MARGIN_BYTES
    tensor_count = 1
    max_width = 0
    for op in graph.ops:
        op_bytes, op_tensor_count = _OP_OVERHEADS.get(op.kind, _DEFAULT_OP_OVERHEAD)
        tail_bytes += op_bytes
        tensor_count += op_tensor_count
        if op.kind in WEIGHTED_KINDS:
            tail_bytes += 2 * _align_size(4 * op.shape[-1])  # a multiplier and a shift per channel
            max_width = max(max_width, op.shape[-1])
    return tail_bytes, tensor_count, max_width


def _list_scratch_buffers(graph: Graph, helium: bool) -> tuple[list[_Buffer], list[_Buffer]]:
    """Return the scratch buffers that every build needs, and those that CMSIS-NN adds.

    Each is (bytes, step, step), as it is live for one operator. `helium` allows for the larger Helium buffers.
    """
    common_scratch = []
    cmsis_scratch = []
    for step, op in enumerate(graph.ops, 1):
        if op.kind == POOL:
            cmsis_scratch.append((_align_size(4 * op.shape[-1]), step, step))
        elif op.kernel != (1, 1) and op.kind in WEIGHTED_KINDS and (size := _compute_im2col_bytes(op, helium)):
            cmsis_scratch.append((_align_size(size), step, step))
        elif op.kind == "MEAN":
            common_scratch += [(size, step, step) for size in (16, _align_size(4 * prod(op.shape)), 16)]
    return common_scratch, cmsis_scratch


def _compute_im2col_bytes(op: Op, helium: bool) -> int:
    """Return the im2col buffer size of CMSIS-NN's DSP kernel, or with `helium` of its Helium kernel if larger."""
    area = prod(op.kernel)
    channels = op.input_shapes[0][-1]
    if op.kind == CONV:
        return 4 * _align_size(area * channels)
    dsp_bytes = 0 if op.kernel == (3, 3) else 2 * channels * area
    return max(dsp_bytes, 4 * _HELIUM_CHANNEL_BLOCK * area) if helium else dsp_bytes


def _plan_buffers(buffers: list[_Buffer], step_count: int) -> int:
    """Return the bytes that TFLite Micro's greedy planner uses for `buffers`.

    It allocates the largest buffer first (the later one on a tie), in the lowest gap that is free for its lifetime.
    Each buffer is (bytes, first step, last step), with inclusive steps in 0..`step_count`.
    """
    allocations: list[list[tuple[int, int]]] = [[] for _ in range(step_count + 1)]  # (start, end), by step
    total_bytes = 0
    for size, first_step, last_step in sorted(buffers, key=itemgetter(0))[::-1]:
        lifetime = allocations[first_step : last_step + 1]
        offset = 0
        for start, end in sorted(chain.from_iterable(lifetime)):
            if start - offset >= size:
                break
            if end > offset:
                offset = end
        for spans in lifetime:
            spans.append((offset, offset + size))
        total_bytes = max(total_bytes, offset + size)
    return total_bytes
