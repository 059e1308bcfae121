"""Every training stage on torch's `meta` device, which reveals a tensor left on the CPU without needing a GPU."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nas.model.network import Network
from nas.model.pretrained import get_unpruned_architecture
from nas.model.storage import get_inheritable_state, module_to_safetensors
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.training.batches import FrameDataset
from nas.training.fitting import derive_network, fit_network, rank_parent_channels
from nas.training.inference import build_teacher_cache, compute_logits
from nas.training.loop import Trainer, TrainingSchedule
from nas.training.probe import LinearProbeBaseline
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_loss,
    generate_colour_frames,
)

aten = torch.ops.aten
SPACE = load_space("mobilenetv3_small")


class CudaDeviceRules(TorchDispatchMode):
    """Raises where CUDA would for operands on two devices. Values that are read back from `meta` are ones."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = [args[0]] if function is aten.index.Tensor and args[0].is_meta else tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if function is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if function is aten.copy_.default:
            return args[0]
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{function} has operands on two devices")
        return function(*args, **kwargs)


@pytest.fixture
def dataset(monkeypatch):
    """A dataset on `meta`. Fused Adam, foreach clipping and autocast reject that device by name, and are patched."""
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *args, foreach: clip_grad_norm_(*args))
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
    pixels, labels = generate_colour_frames(16)
    with CudaDeviceRules():
        yield FrameDataset({32: pixels[:, :32, :32], 48: pixels}, labels, device="meta")


def test_tensor_left_on_cpu_is_detected(dataset: FrameDataset):
    with pytest.raises(RuntimeError, match="two devices"):
        Network(SMALL_GRAPH)(dataset.get_pixels(48, np.arange(2)).permute(0, 3, 1, 2).float())


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_parent_training_stays_on_device(dataset: FrameDataset):
    graphs = [lower(get_unpruned_architecture(SPACE.base, resolution), PAPER_TASKS) for resolution in (32, 48)]
    trainer = Trainer(
        Network(graphs[0]), create_loss(weighting="dwa"), dataset, TrainingSchedule(steps=2, batch_size=4), seed=0
    )
    for (step, _), graph in zip(trainer.iterate_steps(), graphs, strict=True):
        trainer.run_step(step, graph.resolution, graph)
        trainer.load_state_dict({name: tensor.cpu() for name, tensor in trainer.state_dict().items()})
    rank_parent_channels(trainer.model, dataset)
    assert all(tensor.is_meta for tensor in trainer.state_dict().values())


@pytest.mark.parametrize(("head", "weighting"), [("projection", "dwa"), ("fusion", "uncertainty")])
def test_finalist_training_stays_on_device(dataset: FrameDataset, head, weighting):
    parent = Network(lower(get_unpruned_architecture(SPACE.base, 48), PAPER_TASKS))
    state = get_inheritable_state(parent)
    architecture = SPACE.build_architecture(SPACE.get_smallest_choices() | {"resolution": 48, "head.kind": head})
    dataset.resolutions = [48]
    dataset.teacher_cache = build_teacher_cache(parent, dataset, crop_count=8, augment="capsule", seed=0)
    network = derive_network(architecture, PAPER_TASKS, state, dataset)
    fit_network(
        network,
        create_loss(weighting=weighting),
        dataset,
        TrainingSchedule(steps=2, batch_size=6),
        seed=0,
        keep_float=True,
    )
    assert all(tensor.is_meta for tensor in network.state_dict().values())
    assert [logits.shape for logits in compute_logits(network, dataset)] == [(16, 5), (16, 2)]
    baseline = LinearProbeBaseline(network.graph, state, PAPER_TASKS, dataset, dataset)
    assert baseline.compute_auroc_margin(network) < 0  # the logits are constant
    assert module_to_safetensors(network)
