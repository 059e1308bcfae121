"""Data-aware structured pruning: rank a parent's channels once, then refit each candidate by least squares.

After `rank_channels`, the first k channels of every layer are the k that explain most of what its consumers compute.
A candidate inherits those, and `refit_network` solves its pointwise convolutions, from the input onwards, to reproduce
the parent's activations. Each regression reads the candidate's own input, so it also corrects the errors before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nas.model.channels import get_channel_groups, permute_channels
from nas.model.layers import NORM_EPSILON, ConvLayer
from nas.model.network import Network
from nas.space.graph import ADD, CONV, INPUT, Graph, Op

_MAX_ROWS = 8192  # pixels in one covariance update or regression
# The ridge penalty on departing from the parent's weights, relative to each input channel's variance, is
# _RIDGE + _RIDGE_PER_UNKNOWN * (input channels / rows).
_RIDGE = 0.01
_RIDGE_PER_UNKNOWN = 0.1
_VARIANCE_FLOOR = 1e-4  # of a channel's variance: with less unexplained, the selected channels determine it
_EPSILON = 1e-12


def select_channels(covariances: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return all channel indices in the order of greedy forward selection (a pivoted Cholesky factorisation).

    Consumer i computes `weights[i] @ x` from channels x whose covariance is `covariances[i]`. Each step selects the
    channel that adds most to the sum, over consumers, of the fraction of output variance that regression explains.
    Covariances are (channels, channels), and weights (outputs, channels). The result is int64, most important first.
    """
    residuals = [covariance.to("cpu", torch.float64, copy=True) for covariance in covariances]
    floors = [_VARIANCE_FLOOR * residual.diagonal() + _EPSILON for residual in residuals]
    cross_covariances = []  # the cross-covariance of each consumer's normalised output with each channel's residual
    for weight, residual in zip(weights, residuals, strict=True):
        weight = weight.to("cpu", torch.float64)
        cross = weight @ residual
        cross_covariances.append(cross / (cross * weight).sum().clamp_min(_EPSILON).sqrt())
    order: list[int] = []
    for _ in range(len(residuals[0])):
        variances = [
            residual.diagonal().clamp_min(0) + floor for residual, floor in zip(residuals, floors, strict=True)
        ]
        gains = torch.stack([cross.square().sum(0) for cross in cross_covariances]).div(torch.stack(variances)).sum(0)
        gains[order] = -1
        channel = int(gains.argmax())
        order.append(channel)
        for residual, cross, variance in zip(residuals, cross_covariances, variances, strict=True):
            coefficients = residual[channel] / variance[channel]
            cross.addr_(cross[:, channel].clone(), coefficients, alpha=-1)
            residual.addr_(residual[:, channel].clone(), coefficients, alpha=-1)
    return torch.tensor(order)


@torch.no_grad()
def rank_channels(network: Network, batches: Iterable[Tensor]) -> None:
    """Sort the channels of `network` by their importance on `batches` of pixels, preserving its outputs.

    It works in place, most important first, and leaves `network` in evaluation mode. Importance is the variance of the
    consuming convolutions' outputs that a channel explains.
    Each batch is float NCHW in 0..1.
    """
    groups = get_channel_groups(network.graph)
    consumers = defaultdict(list)
    covariances = _measure_input_covariances(network.eval(), batches)
    for op in covariances:
        consumers[groups[op.inputs[0]]].append(op)
    for group_name, ops in consumers.items():
        ops = [op for op in ops if op.has_batch_norm] or ops  # a squeeze-excite gate does not affect the ranking
        inputs = [covariances[op] for op in ops]
        weights = [network.get_layer(op).get_folded_parameters(op)[0].flatten(1) for op in ops]
        if ops[0].name.startswith("task"):  # a few channels would explain the logits, so explain all features too
            inputs.append(inputs[0])
            weights.append(torch.eye(len(inputs[0])))
        permute_channels(network, group_name, select_channels(inputs, weights))


@torch.no_grad()
def refit_network(network: Network, parent: Network, pixels: Tensor) -> None:
    """Refit the 1x1 convolutions of `network` in place, by ridge regression, to reproduce the activations of `parent`.

    `network` has inherited its weights from `parent`. A residual block that `parent` lacks becomes the identity.

    Both networks take their batch-norm statistics from the NCHW `pixels`, which are resized for `parent`. `network` is
    left in evaluation mode, and `parent` in training mode with a momentum of 1.
    """
    targets = _match_targets(network.graph, parent.graph)
    parent_ops = {op.name: op for op in parent.graph.ops}
    skips = {op.inputs[0]: op.inputs[1] for op in network.graph.ops if op.kind == ADD}
    momentum = network.momentum
    network.train().momentum = 1.0
    parent.train().momentum = 1.0
    parent_pixels = functional.interpolate(pixels, parent.graph.resolution, mode="bilinear", antialias=True)
    parent_steps = parent.iterate_ops(parent_pixels, parent.graph)
    target = pixels
    target_name = INPUT
    for op, tensors in network.iterate_ops(pixels, network.graph):
        is_residual_branch = op.has_batch_norm and op.name in skips
        if op.name not in targets:
            if is_residual_branch:  # a block that the parent lacks starts as the identity
                network.get_layer(op).gain.zero_()
            continue
        if targets[op.name] != target_name:
            target_name = targets[op.name]
            target_op, parent_tensors = next(step for step in parent_steps if step[0].name == target_name)
            target_inputs = [parent_tensors[name] for name in target_op.inputs]
            target = parent.run_op(target_op._replace(fused_activation="none"), *target_inputs)
        x = tensors[op.inputs[0]]
        y = target[:, : op.shape[-1]]
        if y.shape[2] != x.shape[2]:  # the candidate has another stride
            y = functional.adaptive_avg_pool2d(y, x.shape[2])
        if is_residual_branch:
            y = y - tensors[skips[op.name]][:, : y.shape[1]]
        prior = x.new_zeros(y.shape[1], x.shape[1])
        if parent_op := parent_ops.get(op.name):
            weight = (
                parent.get_layer(parent_op)
                .get_folded_parameters(parent_op._replace(fused_activation="none"))[0]
                .flatten(1)
            )
            prior[:, : weight.shape[1]] = weight[: y.shape[1], : x.shape[1]]
        _solve_layer(network.get_layer(op), _sample_rows(x), _sample_rows(y), prior, has_norm=op.has_batch_norm)
    network.eval().momentum = momentum


def _sample_rows(x: Tensor) -> Tensor:
    """Return the NCHW tensor `x` as (pixels, channels), sampled with replacement to `_MAX_ROWS` rows if it has more.

    The seed is fixed, so tensors with equal frame counts and spatial shapes give the same pixels.
    """
    rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    if len(rows) <= _MAX_ROWS:
        return rows
    return rows[torch.randint(len(rows), (_MAX_ROWS,), generator=torch.Generator().manual_seed(0))]


def _measure_input_covariances(network: Network, batches: Iterable[Tensor]) -> dict[Op, Tensor]:
    """Return the float64 covariance of the input channels of each trainable `CONV_2D` of `network` but the stem.

    It is measured on at most `_MAX_ROWS` pixels of each of the NCHW `batches`.
    The batches are images in 0..1, and each covariance is (input channels, input channels).
    """
    moments: dict[Op, Tensor] = {}  # the second moments of the channels and a constant 1
    for pixels in batches:
        for op, tensors in network.iterate_ops(pixels, network.graph):
            if op.kind == CONV and op.params and INPUT not in op.inputs:
                rows = functional.pad(_sample_rows(tensors[op.inputs[0]]), (0, 1), value=1).double()
                moments[op] = rows.T @ rows + moments.get(op, 0)
    covariances = {}
    for op, moment in moments.items():
        moment = moment / moment[-1, -1]
        mean = moment[-1, :-1]
        covariances[op] = moment[:-1, :-1] - torch.outer(mean, mean)
    return covariances


def _get_block_name(op: Op) -> str:
    """Return the name of `op` up to its first dot, such as `s2b1` for `s2b1.project`."""
    return op.name.partition(".")[0]


def _match_targets(graph: Graph, parent: Graph) -> dict[str, str]:
    """Return, for each pointwise convolution of `graph` that is refitted, the op of `parent` that it reproduces.

    Both are op names. The target is the op of the same name, with two exceptions. A head's hidden layer reproduces
    `pool`. A block's projection reproduces the output of that block, or of the last of the blocks that `graph` drops
    directly after it in the same stage.
    """
    parent_names = [op.name for op in parent.ops]
    kept_blocks = set(map(_get_block_name, graph.ops))
    targets = {}
    for op in graph.ops:
        if op.source in ("hidden", "projection"):  # parents have no such layer, so it reproduces their pooled features
            targets[op.name] = "pool"
        elif op.kind == CONV and op.kernel == (1, 1) and op.name in parent_names:
            targets[op.name] = op.name
        if op.name.endswith(".project") and op.name in parent_names:
            # Its target is the block's output, or that of the dropped blocks that follow it in the same stage.
            block = _get_block_name(op)
            stage = block.rstrip("0123456789")
            for later in parent.ops[parent_names.index(op.name) :]:
                later_block = _get_block_name(later)
                if later_block != block and (later_block in kept_blocks or not later_block.startswith(stage)):
                    break
                targets[op.name] = later.name
    return targets


def _solve_layer(layer: ConvLayer, x: Tensor, y: Tensor, prior: Tensor, *, has_norm: bool) -> None:
    """Set the first outputs of `layer` to the ridge regression of the rows `y` on the rows `x`, around `prior`.

    `x` is (rows, inputs), `y` is (rows, outputs), and `prior` is the (outputs, inputs) weight that the penalty shrinks
    towards. The bias is set too, and with `has_norm` the batch-norm gain, but not the running statistics.
    """
    row_count, output_count = y.shape
    x_mean = x.mean(0)
    y_mean = y.mean(0)
    x = x - x_mean
    covariance = (x.T @ x).double() / row_count
    cross = (x.T @ (y - y_mean)).double() / row_count
    variance = covariance.diagonal()
    ridge = _RIDGE + _RIDGE_PER_UNKNOWN * x.shape[1] / row_count
    penalty = ridge * (variance + 0.01 * variance.mean()) + _EPSILON
    weight = torch.linalg.solve(covariance + penalty.diag(), cross + penalty[:, None] * prior.T).T
    if has_norm:
        # As in `rescale_filters`, the median filter gets an L2 norm of 1, and batch norm restores the output's moments.
        scale = 1 / weight.norm(dim=1).median().clamp_min(1e-3)
        weight = weight * scale
        output_variance = ((weight @ covariance) * weight).sum(1).clamp_min(0)
        layer.gain[:output_count] = (output_variance + NORM_EPSILON).sqrt() / scale
        layer.bias[:output_count] = y_mean
    else:
        layer.bias[:output_count] = y_mean - weight.float() @ x_mean
    layer.weight[:output_count] = weight[:, :, None, None]
