"""A Graph as a torch module, in float or simulated int8, and the measurement of a module's size."""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from nas.model.layers import ConvLayer, run_convolution
from nas.model.quantisation import QuantisationPlan, fake_quantise_output_, fake_quantise_weight
from nas.space.graph import ADD, DEPTHWISE, HARD_SWISH, INPUT, POOL, RESHAPE, Graph, Op
from nas.tflite.quantisation import FloatLayer, QuantizedModel

# Hard-swish leaves some channels with less variation than one int8 step, and cannot be equalised as a ReLU can. Without
# this floor, the next batch norm amplifies their rounding noise to unit variance. It suits filters of about unit norm.
VARIANCE_FLOOR = 0.03
_get_quantisation_plan = lru_cache(maxsize=64)(QuantisationPlan)


def get_layer_key(name: str) -> str:
    """Return the key in `Network.layers` for the op or source called `name`."""
    return name.replace(".", "_")


def has_variance_floor(op: Op) -> bool:
    """Return whether the batch norm of `op` trains with `VARIANCE_FLOOR`: it is depthwise, and follows a hard-swish."""
    return op.kind == DEPTHWISE and op.inputs[0].endswith(".hswish")


class Network(nn.Module):
    """Runs `graph` on NCHW RGB pixels in 0..1, and returns one tensor of logits for each task.

    In training mode, batch norm and int8 ranges use each batch's statistics. In evaluation mode both are frozen and
    batch norm is folded, as in the exported network. Gradients propagate in both modes. Set `quantised` to simulate
    int8.
    """

    ranges: Tensor  # the running (minimum, maximum) of each observed tensor
    # The batch-norm (means, variances) of all layers without int8 rounding. None if the layers' own are the only ones.
    float_statistics: Tensor | None

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.quantised = False
        self.momentum = 0.1  # of batch-norm statistics and ranges
        self.variance_floor = VARIANCE_FLOOR
        self.register_buffer("float_statistics", None)
        self.layers = nn.ModuleDict({get_layer_key(op.name): ConvLayer(op) for op in graph.ops if op.weight_shape})
        self.register_buffer("ranges", torch.zeros(len(_get_quantisation_plan(graph).observed), 2))

    def get_layer(self, op: Op) -> ConvLayer:
        """Return the layer that holds the parameters of the convolution `op`."""
        layer = self.layers[get_layer_key(op.name)]
        assert isinstance(layer, ConvLayer)
        return layer

    def get_trained_layers(self) -> list[tuple[Op, ConvLayer]]:
        """Return each convolution that has trainable parameters with its layer, in execution order."""
        return [(op, self.get_layer(op)) for op in self.graph.ops if op.params]

    def forward(self, pixels: Tensor, graph: Graph | None = None) -> list[Tensor]:
        """Return each task's logits, of shape (frames, classes), for the NCHW `pixels` in 0..1.

        `graph` runs the same layers at another resolution. None selects the network's graph.
        """
        graph = graph or self.graph
        _, tensors = list(self.iterate_ops(pixels, graph))[-1]
        return [tensors[name] for name in graph.outputs]

    def iterate_ops(self, pixels: Tensor, graph: Graph) -> Iterator[tuple[Op, dict[str, Tensor]]]:
        """Run `graph` on `pixels`, yielding each op just before it runs, with one dict of the live tensors.

        The dict, keyed by name, is the same object at every step, and holds the outputs once the iterator is exhausted.
        If the network is quantised, each output is rounded to int8 levels, and training mode also updates `ranges`.
        `pixels` is a float NCHW batch in 0..1. The live tensors are NCHW too, except the (frames, classes) logits.
        """
        plan = _get_quantisation_plan(graph)
        qparams = plan.compute_qparams(self.ranges) if self.quantised and not self.training else {}
        last_consumers = {name: op for op in graph.ops for name in op.inputs if name not in graph.outputs}
        tensors = {INPUT: pixels[:, : graph.channels].contiguous(memory_format=torch.channels_last)}
        batch_scales: dict[str, Tensor] = {}
        for op in graph.ops:
            yield op, tensors
            inputs = [tensors.pop(name) if last_consumers.get(name) is op else tensors[name] for name in op.inputs]
            tensors[op.name] = self.run_op(op, *inputs)
            if qparams:
                weight = self.get_layer(op).get_folded_parameters(op)[0] if op.weight_shape else None
                fake_quantise_output_(tensors[op.name], op, weight, qparams)
            elif self.quantised:
                plan.fake_quantise_batch_(tensors[op.name], op.name, batch_scales, self.ranges, self.momentum)

    def run_op(self, op: Op, x: Tensor, other: Tensor | None = None) -> Tensor:
        """Return the output of `op` for its inputs `x` and `other`, before any rounding of activations.

        `other` is the second operand of ADD or MUL, and otherwise None. A convolution includes its batch norm and fused
        activation, rounds its weights if the network is quantised, and updates its statistics in training mode.
        The inputs and the result are float NCHW, except that RESHAPE returns (frames, classes).
        """
        if op.kind == HARD_SWISH:
            return functional.hardswish(x)
        if op.kind == POOL:
            return x.mean((2, 3), keepdim=True) if op.shape[0] == 1 else functional.avg_pool2d(x, op.kernel)
        if op.kind == RESHAPE:
            return x.flatten(1)
        if other is not None:
            return x + other if op.kind == ADD else x * other
        layer = self.get_layer(op)
        uses_batch_statistics = op.has_batch_norm and self.training
        weight, bias = (layer.weight, None) if uses_batch_statistics else layer.get_folded_parameters(op)
        y = run_convolution(op, x, fake_quantise_weight(weight) if self.quantised else weight, bias)
        if uses_batch_statistics:
            y = layer.normalise_batch(y, self.momentum, self.variance_floor if has_variance_floor(op) else 0)
        if op.fused_activation == "gate":
            return functional.hardtanh(y, 0, 1)
        return functional.relu(y, inplace=uses_batch_statistics) if op.fused_activation == "relu" else y

    def get_norm_statistics(self) -> Tensor:
        """Return a copy of the running means and variances of all batch norms, as (2, their channels)."""
        layers = [layer for op, layer in self.get_trained_layers() if op.has_batch_norm]
        return torch.cat([torch.stack([layer.mean, layer.variance]) for layer in layers], dim=1)

    def to_float_network(self) -> Network:
        """Return a copy that runs in float, with `float_statistics` in its batch norms if it has them.

        Statistics that were measured in int8 compensate for rounding, which a float network does not have.
        """
        network = deepcopy(self)
        network.quantised = False
        if self.float_statistics is not None:
            layers = [layer for op, layer in network.get_trained_layers() if op.has_batch_norm]
            statistics = self.float_statistics.split([len(layer.mean) for layer in layers], dim=1)
            for layer, (mean, variance) in zip(layers, statistics, strict=True):
                layer.mean.copy_(mean)
                layer.variance.copy_(variance)
        return network

    @torch.no_grad()
    def round_weights(self) -> None:
        """Round every convolution's weights in place to their per-channel int8 levels, keeping the float type.

        Batch norm was calibrated on the rounded weights, and amplifies any difference from them.
        """
        for op in self.graph.ops:
            if op.weight_shape:
                weight = self.get_layer(op).weight
                weight.copy_(fake_quantise_weight(weight))

    @torch.no_grad()
    def to_quantised_model(self) -> QuantizedModel:
        """Return the graph with the folded weights and the quantisation parameters, as exporters read them."""
        layers = {}
        for op in self.graph.ops:
            if op.weight_shape:
                weight, bias = self.get_layer(op).get_folded_parameters(op)
                layers[op.name] = FloatLayer(weight.numpy(force=True).copy(), bias.numpy(force=True).copy())
        return QuantizedModel(self.graph, layers, _get_quantisation_plan(self.graph).compute_qparams(self.ranges))


@torch.no_grad()
def count_params_and_macs(module: nn.Module, *inputs: Tensor) -> tuple[int, int]:
    """Return the parameter count of `module`, and its MACs on `inputs`. It is left in evaluation mode.

    torch's FLOP counter measures the MACs, which are those of convolutions and matrix products.
    """
    with FlopCounterMode(display=False) as counter:
        module.eval()(*inputs)
    return sum(parameter.numel() for parameter in module.parameters()), counter.get_total_flops() // 2
