"""Reads the microcontroller measurements in $NAS_REFERENCE_DATA/mcu as Graphs. They are not in this repository."""

from dataclasses import dataclass
from functools import cache
from math import prod

import pandas as pd

from benchmarks.support.harness import get_reference_directory
from nas.space.graph import ADD, INPUT, MUL, Graph, Op, Shape

# Model id prefixes. A family shares layer shapes, so it is held out of a fit as a whole. The first match applies.
FAMILIES = {
    "mcunet": ("mcunet", "proxyless"),
    "mobilenet_v1": ("st_mbv1", "st_fdmb", "mlperf_vww", "tflm_person_detect"),
    "mobilenet_v2": ("st_mbv2", "mbv2"),
    "mobilenet_v3": ("mbv3",),
    "efficientnet": ("st_effnet",),
    "resnet": ("st_resnet", "mlperf_ic"),
    "plain_cnn": ("edgemark",),
    "speech": ("mlperf_kws", "mlperf_sww"),
    "autoencoder": ("mlperf_ad",),
}


@dataclass(frozen=True)
class McuTables:
    graphs: dict[str, Graph]
    instructions: dict[str, dict[str, list[tuple[Op, int]]]]  # by build, then by model id
    published: pd.DataFrame  # excludes the models whose architecture is assumed
    m55_kernels: pd.DataFrame


def get_family(model_id: str) -> str:
    """Return the key of FAMILIES that `model_id` belongs to."""
    return next(name for name, prefixes in FAMILIES.items() if model_id.startswith(prefixes))


@cache
def read_tables() -> McuTables:
    """Return the measurement tables, or exit if NAS_REFERENCE_DATA is not set."""
    directory = get_reference_directory() / "mcu"
    layers = pd.read_csv(directory / "layers.csv", keep_default_na=False)
    graphs = {model_id: _build_graph(rows) for model_id, rows in layers.groupby("model_id")}
    emulated = pd.read_csv(directory / "emulated_instructions.csv")
    instructions: dict[str, dict[str, list[tuple[Op, int]]]] = {}
    for (build, model_id), rows in emulated.groupby(["build", "model_id"]):
        ops = [graphs[model_id].ops[index] for index in rows.idx]
        instructions.setdefault(build, {})[model_id] = list(zip(ops, rows.instructions, strict=True))
    published = pd.read_csv(directory / "published.csv")
    published = published[~published.arch_match.str.startswith("assumed")]
    return McuTables(graphs, instructions, published, pd.read_csv(directory / "published_m55_kernels.csv"))


def _parse_dimensions(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in (text or "1x1").split("x"))


def _build_graph(rows: pd.DataFrame) -> Graph:
    """Return the graph of one model's `rows` of layers.csv, which lists no edges.

    An op reads the newest tensor with its input shape. Skip connections are inferred from `live_bytes`.
    """
    shapes: dict[str, Shape] = {INPUT: _parse_dimensions(rows.in_shape.iloc[0])[1:]}
    ops: list[Op] = []
    unread: set[str] = set()
    sole_live_inputs: set[str] = set()  # tensors that an op read while no other input tensor was live
    for row in rows.itertuples():
        input_shape = _parse_dimensions(row.in_shape)[1:]
        output_shape = _parse_dimensions(row.out_shape)[1:]
        newest_first = list(reversed(shapes))
        inputs: tuple[str, ...]
        if row.op in (ADD, MUL):
            same_shape = [name for name in newest_first[1:] if shapes[name] == output_shape]
            skip_sources = [name for name in same_shape if name in unread]
            if not skip_sources:
                skip_sources = [name for name in same_shape if name in sole_live_inputs]
            if row.op == ADD and skip_sources:
                inputs = (newest_first[0], skip_sources[0])
            else:
                inputs = (newest_first[0], (same_shape or newest_first[1:])[0])
        else:
            inputs = (next((name for name in newest_first if shapes[name] == input_shape), newest_first[0]),)
            if row.live_bytes == prod(input_shape) + prod(output_shape):
                sole_live_inputs.update(inputs)
        input_shapes = tuple(shapes[name] for name in inputs)
        kernel = _parse_dimensions(row.kernel)
        op = Op(str(row.idx), row.op, inputs, input_shapes, output_shape, kernel, _parse_dimensions(row.stride))
        ops.append(op)
        shapes[op.name] = output_shape
        unread = (unread - set(inputs)) | {op.name}
    return Graph(shapes[INPUT], tuple(ops), (ops[-1].name,))
