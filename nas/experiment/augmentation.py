"""Resolves a run's augmentation from the user's options, the run that it continues, and the training frames."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from nas.data.frames import Frames
from nas.messages import Message
from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, TRANSFORMS, TransformRules
from nas.space.architecture import Architecture
from nas.training.invariance import describe_exemptions, describe_mode, select_augmentation


class Augmentation(NamedTuple):
    """A run's augmentation `mode`, its `rules`, and the `warnings` that explain what was chosen from the data."""

    mode: Augment
    rules: TransformRules
    warnings: list[Message]


def resolve_augmentation(
    config: object,
    train: Frames,
    load_network: Callable[[], tuple[Architecture, Mapping[str, Tensor]]],
    *,
    fixed_mode: Augment | None,
    stored: tuple[Augment, TransformRules] | None,
    base_mode: Augment | None = None,
    base_rules: TransformRules = NO_RULES,
) -> Augmentation:
    """Return the augmentation of a run.

    Args:
        config: The user's options, with a switch for each of `TRANSFORMS` that is True, False or None.
        train: The training frames.
        load_network: Returns the architecture and the weights to test transforms with. It is called only if needed.
        fixed_mode: The mode that the user or the recipe sets. It applies to every class, so nothing is tested.
        stored: The mode and the rules of the run that is resumed, or of one on the same data that is reused.
        base_mode: The mode of the export that is retrained. The data may have new classes, so they are tested again.
        base_rules: The rules of that export.
    """
    switches = {name: value for name in TRANSFORMS if (value := getattr(config, name)) is not None}
    rules = (stored[1] if stored else base_rules.drop_exemptions()).add_switches(switches)
    if fixed_mode:
        return Augmentation(fixed_mode, rules.drop_exemptions(), [])
    if stored:
        return Augmentation(stored[0], rules, describe_exemptions(rules, train.tasks))
    if base_mode == "none":
        return Augmentation(base_mode, rules, [])
    mode, rules = select_augmentation(train, *load_network(), base_mode, rules)
    warnings = [] if base_mode else [describe_mode(mode)]
    return Augmentation(mode, rules, warnings + describe_exemptions(rules, train.tasks))
