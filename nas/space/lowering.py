"""Lowers an `Architecture` to its `Graph`. This is the only definition of the layers in a block or a head."""

from collections import Counter
from collections.abc import Sequence

from nas.space.architecture import Architecture, Block, Head, round_channels
from nas.space.graph import (
    ADD,
    CONV,
    DEPTHWISE,
    HARD_SWISH,
    INPUT,
    MUL,
    POOL,
    RESHAPE,
    FusedActivation,
    Graph,
    Op,
    Shape,
    compute_output_size,
)
from nas.task import Task

# The fusion head's statistics branch applies fixed texture filters, averages their responses on a grid,
# and then averages the grid's centre and periphery separately.
TEXTURE_FILTERS = 12
REGION_GRID = 4
STATISTICS_WIDTH = 32
TEXTURE = "statistics.texture"


class _GraphBuilder:
    """Accumulates operators. Each method takes the name `x` of its input tensor and returns its output's name."""

    def __init__(self, input_shape: Shape) -> None:
        self.ops: list[Op] = []
        self.shapes = {INPUT: input_shape}

    def add_op(self, op: Op) -> str:
        """Append `op`, record its output shape and return its name."""
        self.ops.append(op)
        self.shapes[op.name] = op.shape
        return op.name

    def add_elementwise(self, name: str, kind: str, *inputs: str) -> str:
        """Add an operator of `kind` over the tensors `inputs`. Its output has the shape of the first."""
        shapes = tuple([self.shapes[x] for x in inputs])
        return self.add_op(Op(name, kind, inputs, shapes, shapes[0]))

    def add_conv(
        self,
        name: str,
        x: str,
        width: int,
        activation: str = "none",
        *,
        kind: str = CONV,
        kernel: int = 1,
        stride: int = 1,
        same_padding: bool = True,
        has_batch_norm: bool = True,
        has_constant_weights: bool = False,
        source: str = "",
    ) -> str:
        """Add a convolution with `width` output channels, and its `activation`. The options are those of `Op`.

        `relu` and `gate` are fused, and `hswish` adds a separate operator. An empty `source` defaults to `name`.
        """
        # Dense layers are also 1x1 convolutions, because every TFLite Micro release gives those per-channel scales.
        shape = self.shapes[x]
        size = compute_output_size(shape[0], kernel, stride, same_padding=same_padding)
        fused: FusedActivation = "relu" if activation == "relu" else "gate" if activation == "gate" else "none"
        op = Op(
            name,
            kind,
            inputs=(x,),
            input_shapes=(shape,),
            shape=(size, size, width),
            kernel=(kernel, kernel),
            stride=(stride, stride),
            same_padding=same_padding,
            fused_activation=fused,
            has_batch_norm=has_batch_norm,
            has_constant_weights=has_constant_weights,
            source=source or name,
        )
        x = self.add_op(op)
        return self.add_elementwise(f"{name}.hswish", HARD_SWISH, x) if activation == "hswish" else x

    def add_pool(self, name: str, x: str, grid_size: int = 1) -> str:
        """Add an average pool whose output is `grid_size` by `grid_size`."""
        shape = self.shapes[x]
        window = (shape[0] // grid_size,) * 2
        return self.add_op(Op(name, POOL, (x,), (shape,), (grid_size, grid_size, shape[2]), window, window))

    def add_block(self, name: str, x: str, block: Block) -> str:
        """Add the inverted residual `block` on `x`, with `name` as its operators' prefix, and return its output's name.

        The order is 1x1 expansion, depthwise convolution, squeeze-and-excitation, 1x1 projection and residual addition.
        The first, third and last are optional.
        """
        y = self.add_conv(f"{name}.expand", x, block.expanded, block.activation) if block.expanded else x
        width = self.shapes[y][2]
        y = self.add_conv(
            f"{name}.depthwise", y, width, block.activation, kind=DEPTHWISE, kernel=block.kernel, stride=block.stride
        )
        if block.se:
            gate = self.add_pool(f"{name}.se.pool", y)
            gate = self.add_conv(f"{name}.se.reduce", gate, round_channels(width // 4), "relu", has_batch_norm=False)
            gate = self.add_conv(f"{name}.se.expand", gate, width, "gate", has_batch_norm=False)
            y = self.add_elementwise(f"{name}.se.scale", MUL, y, gate)
        y = self.add_conv(f"{name}.project", y, block.width)
        return self.add_elementwise(f"{name}.add", ADD, y, x) if block.residual else y

    def add_statistics_branch(self) -> str:
        """Add the fusion head's branch on the input image, and return the name of its `STATISTICS_WIDTH` features.

        Constant colour and edge filters are averaged over the image's centre and periphery. Two trained layers follow.
        """
        x = self.add_conv(
            TEXTURE, INPUT, TEXTURE_FILTERS, "relu", kernel=2, stride=2, has_batch_norm=False, has_constant_weights=True
        )
        x = self.add_pool("statistics.grid", x, REGION_GRID)
        x = self.add_conv(
            "statistics.regions",
            x,
            2 * TEXTURE_FILTERS,
            kernel=REGION_GRID,
            same_padding=False,
            has_batch_norm=False,
            has_constant_weights=True,
        )
        x = self.add_conv("statistics.hidden", x, STATISTICS_WIDTH, "relu")
        return self.add_conv("statistics.embedding", x, STATISTICS_WIDTH, "relu")

    def add_embedding(self, name: str, x: str, head: Head, branch_count: int) -> str:
        """Add the hidden layer of `head`, if it has one, with its width divided by `branch_count`.

        Returns the name of its output, or `x` for a linear head. A divided width is rounded to a multiple of 8.
        """
        if head.width is None:
            return x
        width = head.width if branch_count == 1 else round_channels(head.width / branch_count)
        if head.kind == "hidden":
            return self.add_conv(name, x, width, head.activation, has_batch_norm=False, source="hidden")
        return self.add_conv(name, x, width, "relu", source="projection")

    def add_heads(self, x: str, head: Head, tasks: Sequence[Task]) -> tuple[str, ...]:
        """Add a classifier for each of `tasks`, and return the names of their logits.

        They read the pooled features `x` through any hidden layer of `head`, which is shared or per task. A fusion head
        adds the logits of a second classifier, on the statistics branch.
        """
        if head.shared:
            embeddings = [self.add_embedding("head", x, head, 1)] * len(tasks)
        else:
            embeddings = [self.add_embedding(f"task{index}.head", x, head, len(tasks)) for index in range(len(tasks))]
        statistics = self.add_statistics_branch() if head.kind == "fusion" else None
        source_kind = "projection" if statistics else head.kind
        outputs = []
        for index, (task, embedding) in enumerate(zip(tasks, embeddings, strict=True)):
            name = f"task{index}"
            width = len(task.classes)
            y = self.add_conv(
                f"{name}.classifier", embedding, width, has_batch_norm=False, source=f"{name}.from_{source_kind}"
            )
            if statistics:
                # The sum of two linear layers equals one linear layer over the concatenated embeddings.
                statistics_logits = self.add_conv(f"{name}.from_statistics", statistics, width, has_batch_norm=False)
                y = self.add_elementwise(f"{name}.join", ADD, y, statistics_logits)
            outputs.append(self.add_op(Op(f"{name}.logits", RESHAPE, (y,), (self.shapes[y],), (width,))))
        return tuple(outputs)


def lower(architecture: Architecture, tasks: Sequence[Task]) -> Graph:
    """Return the graph of TFLite operators that implements `architecture`, with one output for each of `tasks`."""
    input_shape = (architecture.resolution, architecture.resolution, architecture.channels)
    builder = _GraphBuilder(input_shape)
    stride = architecture.stem_stride
    x = builder.add_conv("stem", INPUT, architecture.stem_width, architecture.stem_activation, kernel=3, stride=stride)
    block_counts: Counter[int] = Counter()
    for block in architecture.blocks:
        block_counts[block.stage] += 1
        x = builder.add_block(f"s{block.stage}b{block_counts[block.stage]}", x, block)
    x = builder.add_conv("last", x, architecture.last_width, architecture.last_activation)
    outputs = builder.add_heads(builder.add_pool("pool", x), architecture.head, tasks)
    return Graph(input_shape, tuple(builder.ops), outputs, tuple([task.name for task in tasks]))
