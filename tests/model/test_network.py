from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nas.model.network import Network, count_params_and_macs
from nas.model.storage import build_network, get_inheritable_state, inherit_weights, load_network, module_to_safetensors
from nas.recipes.fusecaps import FuseCaps
from nas.run.settings import FuseCapsSettings
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import PAPER_TASKS
from nas.training.augmentation import normalise_pixels
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.networks import build_calibrated_network, generate_smooth_frames

SPACE = load_space("mobilenetv3_small").limit_resolution(64)


def sample_graph(seed, space=SPACE, **choices):
    return lower(space.build_architecture(space.sample_choices(Random(seed)) | choices), PAPER_TASKS)


def generate_input(graph, frame_count=8):
    return normalise_pixels(torch.from_numpy(generate_smooth_frames(frame_count, graph.resolution, 1)))


def count_with_fvcore(module, *inputs):
    # On import, fvcore compiles two unused losses with `torch.jit.script`, which torch 2.16 removed.
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        from fvcore.nn import FlopCountAnalysis, parameter_count

    with torch.no_grad():
        analysis = FlopCountAnalysis(module.eval(), inputs)
        macs = analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).by_operator()
    return parameter_count(module)[""], macs["conv"] + macs["linear"]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # fvcore uses torch.jit
@pytest.mark.parametrize("name", ["mobilenetv3_small", "mobilenetv3_large"])
@pytest.mark.parametrize("kind", ["linear", "projection", "fusion", "hidden"])
def test_measured_counts_match_graph_and_fvcore(name, kind):
    graph = sample_graph(len(kind), load_space(name).limit_resolution(64), **{"head.kind": kind})
    network = Network(graph)
    assert count_params_and_macs(network, generate_input(graph, 1)) == (graph.params, graph.macs)
    assert count_with_fvcore(network, generate_input(graph, 1)) == (graph.params, graph.macs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_counts_of_other_modules_match_fvcore():
    model = FuseCaps(FuseCapsSettings(), PAPER_TASKS, feature_count=8)
    inputs = model.create_example_inputs()
    assert count_params_and_macs(model, *inputs) == count_with_fvcore(model, *inputs)


@pytest.mark.parametrize("seed", range(6))
def test_sliced_network_matches_source_without_dropped_channels(seed):
    torch.manual_seed(seed)
    choices = SPACE.sample_choices(Random(seed)) | {"head.kind": "linear", "last.width": SPACE.last.width[0]}
    narrow, wide = (sample_graph(seed, **choices | {"last.width": width}) for width in (choices["last.width"], 576))
    source = Network(wide).eval()
    network = Network(narrow).eval()
    assert inherit_weights(network, get_inheritable_state(source)) == []
    source.layers["last"].gain.data[choices["last.width"] :] = 0
    torch.testing.assert_close(network(generate_input(narrow)), source(generate_input(narrow)))


def test_widened_network_initially_matches_source():
    values = SPACE.model_dump()
    values["stages"][2].update({"width": (40, 56), "kernel": (5, 7)})
    wide = Space.model_validate(values)
    small, large = (
        lower(space.build_architecture(space.get_largest_choices() | {"stage3.depth": 1}), PAPER_TASKS)
        for space in (SPACE, wide)
    )
    source = build_calibrated_network(small, 0)
    source.quantised = False
    network = Network(large).eval()
    assert {"s3b1.project", "s3b1.depthwise"} <= set(inherit_weights(network, get_inheritable_state(source)))
    torch.testing.assert_close(network(generate_input(small)), source(generate_input(small)), atol=1e-3, rtol=1e-3)


def test_folded_batch_norm_matches_batch_statistics():
    graph = sample_graph(1)
    network = build_network(graph, {})
    pixels = generate_input(graph, 256)
    network.momentum = 1.0
    with torch.no_grad():
        expected = network(pixels)
        torch.testing.assert_close(network.eval()(pixels), expected, atol=0.02, rtol=0.05)


def test_rounding_weights_preserves_int8_values():
    network = build_calibrated_network(lower(SPACE.build_architecture(SPACE.get_smallest_choices()), PAPER_TASKS), 0)
    before = network.to_quantised_model().int_layers
    network.round_weights()
    after = network.to_quantised_model()
    for name, layer in after.int_layers.items():
        assert np.array_equal(layer.weight, before[name].weight)
        assert np.allclose(layer.weight * layer.scales[:, None, None, None], after.layers[name].weight, atol=1e-5)


def test_stored_weights_reproduce_int8_outputs(tmp_path):
    graph = sample_graph(2)
    network = build_calibrated_network(graph, 0)
    (tmp_path / "weights").write_bytes(module_to_safetensors(network))
    loaded = load_network(tmp_path / "weights", graph)
    loaded.quantised = True
    torch.testing.assert_close(loaded(generate_input(graph)), network(generate_input(graph)), atol=0, rtol=0)


def test_low_variance_channel_is_not_amplified_after_hard_swish():
    network = Network(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)).train()
    network.momentum = 1
    op = next(op for op in network.graph.ops if op.name == "s2b1.depthwise")
    rounding_noise = 0.01 * torch.randn(16, 24, 8, 8)
    with torch.no_grad():
        training_output = network.run_op(op, rounding_noise)
        assert training_output.std() < 0.1
        torch.testing.assert_close(network.eval().run_op(op, rounding_noise), training_output, atol=1e-4, rtol=1e-3)
