"""Reparameterising a pretrained network: sorting channels for slicing, and equalising scales for int8 and Adam."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from nas.model.layers import NORM_EPSILON
from nas.model.network import Network
from nas.space.graph import ADD, CONV, DEPTHWISE, INPUT, Graph

_TARGET_RELU_RANGE = 6.0
_RANGE_STD_COUNT = 4.0  # a channel's range ends this many standard deviations above its mean
_MAX_SCALE_FACTOR = 16.0
_DEAD_VARIANCE = 10 * NORM_EPSILON
_LINEAR_REGION_BIAS = 1.5  # keeps a unit-variance channel in the increasing part of hard-swish


def get_channel_groups(graph: Graph) -> dict[str, str]:
    """Return, for each tensor of `graph`, a name shared by all tensors whose channels must keep one order."""
    groups = {INPUT: INPUT}
    for op in graph.ops:
        groups[op.name] = op.name
        if op.kind != CONV:
            merged_groups = {op.name, *(groups[name] for name in op.inputs)}
            groups = {name: op.name if group in merged_groups else group for name, group in groups.items()}
    return groups


def _order_by_diversity(filters: Tensor, importance: Tensor) -> Tensor:
    """Return the indices of `filters` in greedy Gram-Schmidt order, weighted by `importance`.

    A stem's most important filters are near-duplicates that measure brightness, but a sliced stem still needs colour.
    `filters` is (output channels, input channels, height, width). `importance` and the result are (output channels,).
    """
    residuals = functional.normalize(filters.flatten(1))
    order = torch.zeros(0, dtype=torch.long)
    for _ in filters:
        scores = (importance.sqrt() * residuals.square().sum(1)).index_fill(0, order, -1)
        order = torch.cat([order, scores.argmax()[None]])
        direction = functional.normalize(residuals[order[-1]], dim=0)
        residuals = residuals - torch.outer(residuals @ direction, direction)
    return order


@torch.no_grad()
def sort_channels(network: Network) -> None:
    """Sort the channels of `network` by their scale times their consumers' weight norms, preserving its outputs.

    It works in place, most important first. The stem's channels are ordered for diverse filters as well, and the inputs
    of a classifier by their scale alone.
    """
    groups = get_channel_groups(network.graph)
    producers = defaultdict(list)
    consumers = defaultdict(list)
    for op, _ in network.get_trained_layers():
        producers[groups[op.name]].append(op)
        if op.kind == CONV:
            consumers[groups[op.inputs[0]]].append(op)
    for group in [group for group in producers if group in consumers]:
        norm_producers = [op for op in producers[group] if op.has_batch_norm]
        if norm_producers:
            scale = network.get_layer(norm_producers[-1]).gain.abs()
        else:
            scale = network.get_layer(producers[group][-1]).weight.flatten(1).norm(dim=1)
        main_consumers = [op for op in consumers[group] if op.has_batch_norm or not norm_producers] or consumers[group]
        weights = [network.get_layer(op).weight for op in main_consumers]
        usage = torch.stack([weight.flatten(1).norm(dim=0) / weight.norm() for weight in weights]).sum(0)
        if any(op.name.startswith("task") for op in consumers[group]):
            usage = torch.ones_like(usage)  # classifiers are randomly initialised, so their weights are uninformative
        if group == groups[network.graph.ops[0].name]:
            order = _order_by_diversity(network.get_layer(producers[group][0]).weight, scale * usage)
        else:
            order = (scale * usage).argsort(descending=True, stable=True)
        permute_channels(network, group, order)


@torch.no_grad()
def permute_channels(network: Network, group_name: str, order: Tensor) -> None:
    """Permute the channels of the group `group_name` of `network` into `order`, preserving its outputs.

    It works in place: new channel i is old channel `order[i]`. `group_name` is a value of `get_channel_groups`.
    """
    groups = get_channel_groups(network.graph)
    for op, layer in network.get_trained_layers():
        if groups[op.name] == group_name:
            for tensor in layer.state_dict().values():
                tensor.copy_(tensor[order])
        if op.kind == CONV and groups[op.inputs[0]] == group_name:
            layer.weight.copy_(layer.weight[:, order])


def _compensate_scaling(network: Network, tensor_name: str, factors: Tensor) -> None:
    """Adjust the layers after `tensor_name`, whose channels were multiplied by `factors`, to preserve the outputs.

    `factors` is (channels,), and `network` is modified in place.
    """
    scaled_tensors = {tensor_name}
    ops = {op.name: op for op in network.graph.ops}
    for op in network.graph.ops:
        if op.kind == ADD and op.inputs[1] in scaled_tensors:
            branch = network.get_layer(ops[op.inputs[0]])
            branch.gain.mul_(factors)
            branch.bias.mul_(factors)
            scaled_tensors.add(op.name)
        elif op.inputs[0] not in scaled_tensors:
            continue
        elif op.kind == DEPTHWISE:  # its batch norm absorbs the factors, so its weights keep a scale that trains well
            network.get_layer(op).mean *= factors
            network.get_layer(op).variance *= factors**2
        elif op.kind == CONV:
            network.get_layer(op).weight /= factors[:, None, None]
        else:
            scaled_tensors.add(op.name)


@torch.no_grad()
def equalise_relu_ranges(network: Network) -> None:
    """Cross-layer equalisation: scale all ReLU channels of `network` to one range, preserving its outputs."""
    for op, layer in network.get_trained_layers():
        if op.has_batch_norm and op.fused_activation == "relu":
            ranges = layer.bias.clamp_min(0) + _RANGE_STD_COUNT * layer.gain.abs()
            factors = (_TARGET_RELU_RANGE / ranges).clamp(1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR)
            layer.gain.mul_(factors)
            layer.bias.mul_(factors)
            _compensate_scaling(network, op.name, factors)


@torch.no_grad()
def equalise_stem(network: Network) -> None:
    """Scale each hard-swish stem channel of `network` to unit variance. Its outputs change slightly, so train it after.

    The gains of an ImageNet stem differ by a factor of 100, so under one int8 scale the low-gain channels round to a
    constant and the next batch norm amplifies the error. Hard-swish cannot be rescaled exactly, but it is nearly linear
    for a low-gain channel and nearly a ReLU for a high-gain one.
    """
    op, stem = network.get_trained_layers()[0]
    normal_quantiles = torch.special.ndtri(torch.linspace(0.005, 0.995, 100))[:, None]
    original = functional.hardswish(normal_quantiles * stem.gain + stem.bias)
    stem.bias.copy_(torch.where(stem.gain.abs() < 1, _LINEAR_REGION_BIAS, stem.bias / stem.gain.abs()))
    stem.gain.copy_(torch.where((original * normal_quantiles).sum(0) < 0, -1.0, 1.0))
    equalised = functional.hardswish(normal_quantiles * stem.gain + stem.bias)
    factors = (equalised.std(0) / original.std(0)).clamp(1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR**2)
    _compensate_scaling(network, op.name, factors)


@torch.no_grad()
def rescale_filters(network: Network) -> None:
    """Scale each batch-normalised layer of `network` to a median filter norm of 1, preserving its outputs.

    Adam's step size is independent of a weight's scale, and published weights differ in scale by a factor of 300.
    Without this, a learning rate that is too low for one backbone erases the pretraining of another.
    """
    for op, layer in network.get_trained_layers():
        if op.has_batch_norm:
            factor = 1 / layer.weight.flatten(1).norm(dim=1).median().clamp_min(1e-3)
            # A dead channel is not scaled up: only batch norm's epsilon prevents its noise from being amplified.
            factor = torch.where(layer.variance > _DEAD_VARIANCE, factor, factor.clamp_max(1))
            layer.weight.mul_(factor[:, None, None, None])
            layer.mean.mul_(factor)
            layer.variance.add_(NORM_EPSILON).mul_(factor**2).sub_(NORM_EPSILON).clamp_min_(0)
