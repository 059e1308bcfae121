"""From `--teacher` and `--teacher-weights` to the teacher that a run records, and to its initial weights."""

from torch import Tensor

from nas.errors import UserError
from nas.experiment.config import SearchConfig, get_loadable_weights, get_weights_name
from nas.model.hub import find_cached_weights
from nas.model.pretrained import IMAGENET, NO_WEIGHTS, PRETRAINED_CONFIGS, load_pretrained_state
from nas.model.teacher import TIMM_PREFIX, get_timm_name, load_timm_state
from nas.run.records import RunSettings


def resolve_teacher(config: SearchConfig, stored: RunSettings | None, weights: str) -> str:
    """Return the name under which a run records the teacher of `config`, or else the `stored` one, or the default.

    It is `none`, `imagenet`, `file DIGEST` for MobileNetV3-Large from a file, `timm:NAME` or `timm:NAME file DIGEST`.
    Unlabelled frames make `imagenet` the default, unless the run's `weights` avoid downloads and it needs one.

    Raises:
        UserError: `teacher_weights` is set, and `teacher` is `none` or another file.
    """
    if config.teacher and (timm_name := get_timm_name(config.teacher)) is not None:
        file_name = f" {get_weights_name(config.teacher_weights)}" if config.teacher_weights else ""
        return f"{TIMM_PREFIX}{timm_name}{file_name}"
    if config.teacher_weights and (config.teacher or IMAGENET).lower() != IMAGENET:
        raise UserError(f"--teacher-weights: --teacher is {config.teacher}; omit that, or pass --teacher timm:NAME")
    if option := config.teacher_weights or config.teacher:
        return get_weights_name(option)
    if stored:
        return stored.search.teacher
    if config.unlabelled and (weights == IMAGENET or find_cached_weights(PRETRAINED_CONFIGS["large"].repository)):
        return IMAGENET
    return NO_WEIGHTS


def load_teacher_state(config: SearchConfig, teacher: str) -> dict[str, Tensor]:
    """Return the initial weights of the `teacher` that `resolve_teacher` returned for `config`.

    Raises:
        UserError: They cannot be loaded, or they are from a file that `config` does not name.
    """
    timm_name = get_timm_name(teacher)
    if timm_name is not None and (config.teacher_weights or teacher == f"{TIMM_PREFIX}{timm_name}"):
        return load_timm_state(timm_name, config.teacher_weights)
    if timm_name is None and (weights := get_loadable_weights(config.teacher_weights or config.teacher, teacher)):
        return load_pretrained_state(weights, "large", for_int8=False)
    raise UserError(f"{config.run.path}: its teacher starts from a file; pass that again, or --teacher none")
