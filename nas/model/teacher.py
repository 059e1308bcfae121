"""Any timm model as the teacher for knowledge distillation."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nas.errors import UserError
from nas.host import isolate_host
from nas.model.checkpoints import list_mismatches, read_checkpoint, remove_key_prefix
from nas.model.hub import download_weights
from nas.model.network import count_params_and_macs
from nas.task import Task

TIMM_PREFIX = "timm:"
_FROZEN_GROUP_FRACTION = 0.4  # early layers take much of the training time, and gain little from it


def get_timm_name(teacher: str) -> str | None:
    """Return the model that `teacher` names as `timm:NAME`, or None if it has another form.

    `NAME` may start with `timm/`, as it does on huggingface.co. Anything after a space is ignored.
    """
    if not teacher.lower().startswith(TIMM_PREFIX):
        return None
    return teacher[len(TIMM_PREFIX) :].strip().removeprefix("hf-hub:").removeprefix("timm/").partition(" ")[0]


def _create_trunk(name: str, **options: Any) -> Any:
    """Return timm's model `name` without its classifier, built with timm's `options`.

    Raises:
        UserError: timm has no such model.
    """
    with isolate_host():  # it imports the hub's client
        import timm

    if not timm.is_model(name):
        matches = get_close_matches(name, timm.list_models(), n=1)
        hint = f"did you mean {matches[0]}?" if matches else "choose one of timm.list_models()"
        raise UserError(f"--teacher timm:{name}: timm has no such model; {hint}")
    try:
        with torch.device("meta"):
            is_resizable = isinstance(timm.create_model(name), timm.models.VisionTransformer | timm.models.Eva)
    except RuntimeError as error:
        raise UserError(f"--teacher timm:{name}: {error}") from error
    if is_resizable:  # it then interpolates its position embedding, and need not run at 224 px or more
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    return timm.create_model(name, num_classes=0, **options)


def load_timm_state(name: str, weights: str | None) -> dict[str, Tensor]:
    """Return the initial state of a `TimmTeacher` of the model `name`, without its classifiers.

    It is read from the file `weights`, or else from the hub's weights for that model.

    Raises:
        UserError: There is no such model, or the weights cannot be read or belong to another model.
    """
    trunk = _create_trunk(name)
    if weights:
        path = Path(weights).expanduser()
        shapes = {key: tuple(tensor.shape) for key, tensor in trunk.state_dict().items() if tensor.ndim}
        state = remove_key_prefix(read_checkpoint(path), next(iter(shapes)), path) or {}
        if mismatches := list_mismatches(state, shapes):
            raise UserError(f"{path}: these are not weights of timm's {name}: {mismatches[0]}")
        trunk.load_state_dict(state, strict=False)
    elif repository := trunk.pretrained_cfg.get("hf_hub_id"):
        path = download_weights(repository, remedy="--teacher-weights PATH")
        trunk = _create_trunk(name, pretrained=True, pretrained_cfg_overlay={"file": str(path), "custom_load": False})
    else:
        raise UserError(f"--teacher timm:{name}: this model has no pretrained weights; pass --teacher-weights PATH")
    return dict(trunk.state_dict(prefix="trunk."))


class TimmTeacher(nn.Module):
    """timm's model `name`, with a linear classifier for each of `tasks`. It takes NCHW RGB pixels in 0..1.

    Its weights are those of `state`, and random where `state` has none. Its early layers are frozen.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, tasks: Sequence[Task], state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.trunk = _create_trunk(name)
        config = self.trunk.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(config["std"])[:, None, None])
        self._is_size_fixed = config.get("fixed_input_size") and not getattr(self.trunk, "dynamic_img_size", False)
        self._min_size = config.get("input_size" if self._is_size_fixed else "min_input_size")
        # The trainer recognises classifiers by the prefix `layers.task`.
        self.layers = nn.ModuleDict()
        for index, task in enumerate(tasks):
            self.layers[f"task{index}"] = nn.Linear(self.trunk.head_hidden_size, len(task.classes))
        self.load_state_dict(state, strict=False)
        self._freeze_early_layers()

    def _freeze_early_layers(self) -> None:
        """Exclude the first `_FROZEN_GROUP_FRACTION` of the trunk's blocks from training."""
        from timm.models import group_parameters

        groups = list(group_parameters(self.trunk, self.trunk.group_matcher(), return_values=True).values())
        for group in groups[: int(_FROZEN_GROUP_FRACTION * len(groups))]:
            for parameter in group:
                parameter.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return each task's logits, of shape (frames, classes). `pixels` are resized if the model requires it."""
        if self._min_size and (self._is_size_fixed or pixels.shape[-1] < self._min_size[-1]):
            pixels = functional.interpolate(pixels, self._min_size[1:], mode="bilinear")
        features = self.trunk((pixels - self.mean) / self.std)
        return [classifier(features) for classifier in self.layers.values()]


def count_timm_macs(name: str, resolution: int) -> int:
    """Return the MACs of the `TimmTeacher` of the model `name` for one frame of `resolution` pixels."""
    return count_params_and_macs(TimmTeacher(name, (), {}), torch.zeros(1, 3, resolution, resolution))[1]
