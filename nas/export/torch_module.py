"""Writing a network as `model.py`: a module of standard `torch.nn` layers that needs only torch and safetensors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from runpy import run_path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from jinja2 import StrictUndefined, Template

from nas.model.layers import NORM_EPSILON
from nas.model.network import Network, get_layer_key
from nas.model.standard import get_variance_floor, is_linear_layer, to_standard_state
from nas.model.storage import state_to_safetensors
from nas.space.graph import ADD, DEPTHWISE, HARD_SWISH, INPUT, MUL, POOL, RESHAPE, Graph, Op
from nas.task import Task

MODULE_FILE = "model.py"
MODULE_WEIGHTS_FILE = "model_torch.safetensors"
_TEMPLATE_PATH = Path(__file__).parent / "templates" / "model.py.j2"
_ACTIVATIONS = {"none": "{}", "relu": "F.relu({})", "gate": "F.hardsigmoid({})"}


def _format_layer(network: Network, op: Op) -> str:
    """Return the Python expression that constructs the layer of the convolution `op` of `network`."""
    channels = f"{op.input_shapes[0][-1]}, {op.shape[-1]}"
    if is_linear_layer(op):
        return f"nn.Linear({channels})"
    arguments = [channels, str(op.kernel[0])]
    if op.stride[0] > 1:
        arguments.append(f"stride={op.stride[0]}")
    before, after, _, _ = op.padding
    if after:
        arguments.append(f"padding=({before}, {after})" if op.has_batch_norm else f"padding={after}")
    if op.kind == DEPTHWISE:
        arguments.append(f"groups={op.shape[-1]}")
    if variance_floor := get_variance_floor(network, op):
        arguments.append(f"eps={variance_floor + NORM_EPSILON:.6g}")
    layer = f"{'ConvNorm' if op.has_batch_norm else 'nn.Conv2d'}({', '.join(arguments)})"
    return f"{layer}.requires_grad_(False)" if op.has_constant_weights else layer


def _format_op(op: Op, inputs: Sequence[str], is_input_flat: bool) -> str:
    """Return the Python expression of `op` on the expressions `inputs`, which are 2-D if `is_input_flat`."""
    x = inputs[0]
    if op.weight_shape:
        if is_linear_layer(op) and not is_input_flat:
            x += ".flatten(1)"
        return _ACTIVATIONS[op.fused_activation].format(f"self.{get_layer_key(op.name)}({x})")
    if op.kind == POOL:
        return f"F.adaptive_avg_pool2d({x}, 1)" if op.shape[0] == 1 else f"F.avg_pool2d({x}, {op.kernel[0]})"
    return {HARD_SWISH: "F.hardswish({})", ADD: "{} + {}", MUL: "{} * {}", RESHAPE: "{}"}[op.kind].format(*inputs)


def _generate_statements(graph: Graph) -> Iterator[str]:
    """Yield the statements of the `forward` method of `graph`: one for each layer, and a `return`.

    A result that only the next operator reads is `x`. Any other is named after its operator, or after its block.
    """
    read_counts = Counter(name for op in graph.ops for name in op.inputs)
    variables = {INPUT: "pixels"}
    flat_tensors = set()
    for op, next_op in zip(graph.ops, (*graph.ops[1:], None), strict=True):
        is_input_flat = op.inputs[0] in flat_tensors
        if is_input_flat or (op.weight_shape and is_linear_layer(op)):
            flat_tensors.add(op.name)
        expression = _format_op(op, [variables[name] for name in op.inputs], is_input_flat)
        is_temporary = next_op and op.name in next_op.inputs and read_counts[op.name] == 1
        if next_op and is_temporary and (next_op.kind in (HARD_SWISH, RESHAPE) or op.kind == POOL):
            variables[op.name] = expression
        else:
            variables[op.name] = "x" if is_temporary else get_layer_key(op.name.removesuffix(".hswish"))
            yield f"{variables[op.name]} = {expression}"
    outputs = ", ".join(variables[name] for name in graph.outputs)
    yield f"return {outputs}" if len(graph.outputs) > 1 else f"return ({outputs},)"


def generate_module_files(network: Network, tasks: Sequence[Task], preprocessing: str) -> dict[str, bytes]:
    """Return `model.py` and its weights, by file name, for the float `network` with heads for `tasks`.

    `preprocessing` describes how a frame becomes the module's input.
    """
    graph = network.graph
    template = Template(_TEMPLATE_PATH.read_text("utf-8"), undefined=StrictUndefined, trim_blocks=True)
    source = template.render(
        graph=graph,
        classes={repr(task.name): repr(tuple(task.classes)) for task in tasks},
        preprocessing_steps=[repr(step) for step in preprocessing.split("; ")],
        epsilon=NORM_EPSILON,
        weights_file=MODULE_WEIGHTS_FILE,
        layers={get_layer_key(op.name): _format_layer(network, op) for op in graph.ops if op.weight_shape},
        statements=list(_generate_statements(graph)),
    )
    return {MODULE_FILE: f"{source}\n".encode(), MODULE_WEIGHTS_FILE: state_to_safetensors(to_standard_state(network))}


@torch.no_grad()
def run_module(files: Mapping[str, bytes], pixels: np.ndarray) -> np.ndarray:
    """Return the logits of the `model.py` in `files` for uint8 NHWC `pixels`, as (frames, classes of all tasks)."""
    with TemporaryDirectory() as directory:
        for name in (MODULE_FILE, MODULE_WEIGHTS_FILE):
            Path(directory, name).write_bytes(files[name])
        model = run_path(str(Path(directory, MODULE_FILE)))["load_model"]()
    return torch.hstack(model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)).numpy()
