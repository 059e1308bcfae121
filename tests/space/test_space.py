from random import Random

import pytest
import torch
from torchvision import models

from nas.errors import UserError
from nas.model.network import count_params_and_macs
from nas.settings import locate_settings, to_yaml
from nas.space.architecture import Head, load_architecture
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import PAPER_TASKS

SMALL_SPACE = load_space("mobilenetv3_small")


@pytest.mark.parametrize(
    ("name", "create_model", "has_linear_head"),
    [
        ("mobilenetv3_small", models.mobilenet_v3_small, False),
        ("mobilenetv3_small_linear", models.mobilenet_v3_small, True),
        ("mobilenetv3_large", models.mobilenet_v3_large, False),
    ],
)
def test_counts_match_torchvision(name, create_model, has_linear_head):
    model = create_model(num_classes=7)
    if has_linear_head:
        model.classifier = torch.nn.Linear(576, 7)
    graph = lower(load_architecture(name), PAPER_TASKS)
    assert (graph.params, graph.macs) == count_params_and_macs(model, torch.zeros(1, 3, 224, 224))


@pytest.mark.parametrize(
    ("space_name", "overrides", "architecture_name"),
    [
        ("mobilenetv3_small", {}, "mobilenetv3_small"),
        ("mobilenetv3_small", {"head.kind": "linear"}, "mobilenetv3_small_linear"),
        ("mobilenetv3_large", {}, "mobilenetv3_large"),
    ],
)
def test_space_contains_published_network(space_name, overrides, architecture_name):
    space = load_space(space_name)
    assert space.build_architecture(space.get_largest_choices() | overrides) == load_architecture(architecture_name)


def test_small_space_parameter_range():
    assert lower(SMALL_SPACE.build_architecture(SMALL_SPACE.get_largest_choices()), PAPER_TASKS).params == 1_525_031
    assert lower(SMALL_SPACE.build_architecture(SMALL_SPACE.get_smallest_choices()), PAPER_TASKS).params < 10_000


def test_default_space_contains_pretrained_trunk():
    space = load_space("mobilenetv3_minimal")
    expected = load_architecture("mobilenetv3_minimal").model_copy(update={"head": Head(), "resolution": 192})
    assert space.build_architecture(space.get_largest_choices() | {"head.kind": "linear"}) == expected


@pytest.mark.parametrize(
    ("overrides", "stem_size", "last_size"), [({}, 48, 3), ({"stem.stride": 3}, 32, 2), ({"stage4.stride": 2}, 48, 2)]
)
def test_larger_stride_reduces_feature_map_size(overrides, stem_size, last_size):
    values = load_space("mobilenetv3_minimal").model_dump()
    values["stages"][3]["stride"] = (1, 2)
    space = Space.model_validate(values)
    graph = lower(space.build_architecture(space.get_largest_choices() | {"resolution": 96} | overrides), PAPER_TASKS)
    sizes = {op.name: op.shape[0] for op in graph.ops}
    assert (sizes["stem"], sizes["last"]) == (stem_size, last_size)
    assert overrides.items() <= space.get_smallest_choices().items()


def test_no_sample_exceeds_largest():
    for seed in range(200):
        assert (
            lower(SMALL_SPACE.build_architecture(SMALL_SPACE.sample_choices(Random(seed))), PAPER_TASKS).params
            <= 1_525_031
        )


def test_per_task_heads_divide_width():
    head = Head(kind="hidden", width=256, shared=False)
    architecture = load_architecture("mobilenetv3_small").model_copy(update={"head": head})
    shapes = {op.name: op.shape for op in lower(architecture, PAPER_TASKS).ops}
    assert shapes["task0.head"] == shapes["task1.head"] == (1, 1, 128)


def test_resolution_limit_removes_larger_options():
    assert SMALL_SPACE.limit_resolution(100).resolution == (32, 48, 56, 64, 96)


def test_resolution_limit_below_all_options_is_rejected():
    with pytest.raises(UserError, match=r"24 px.*32 px"):
        SMALL_SPACE.limit_resolution(24)


def test_space_round_trips_through_yaml(tmp_path):
    (tmp_path / "space.yaml").write_text(to_yaml(SMALL_SPACE))
    assert load_space(tmp_path / "space.yaml").dimensions == SMALL_SPACE.dimensions


def test_architecture_round_trips_through_yaml(tmp_path):
    architecture = SMALL_SPACE.build_architecture(SMALL_SPACE.sample_choices(Random(0)))
    (tmp_path / "architecture.yaml").write_text(to_yaml(architecture))
    assert load_architecture(tmp_path / "architecture.yaml") == architecture


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("kernel: 3", "kernal: 3", r"stages\.1: .*'kernal'.*'kernel'"),
        ("kernel: 3", "kernel: 4", r"stages\.1\.kernel"),
        ("[32, 48", "[30, 48", "multiple of 8"),
        ("72, 96], depth: [1, 2, 3], expansion: [0.5,", "72, 192], depth: [1, 2, 3], expansion: [4,", "beyond 4,096"),
        ("width: [8, 16]", "width: []", r"stem\.width"),
        ("base: mobilenetv3_small", "base: mobilenetv3_smal", "'mobilenetv3_small'"),
    ],
)
def test_invalid_space_error_names_key(tmp_path, old, new, pattern):
    path = tmp_path / "space.yaml"
    path.write_text(locate_settings("space", "mobilenetv3_small").read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=pattern):
        load_space(path)
