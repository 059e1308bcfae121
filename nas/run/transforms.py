"""Which transforms of an augmentation mode apply, and to which classes."""

from operator import not_
from typing import Literal, Self, get_args

from pydantic import Field

from nas.settings import Settings

Transform = Literal["mirror", "rotate", "random_crop", "colour_jitter"]
TRANSFORMS: tuple[Transform, ...] = get_args(Transform)
ClassIndex = tuple[int, int]  # the index of a task, and of a class in it


class TransformRules(Settings):
    """Exceptions to an augmentation mode. The default has none, and describes a run that did not record the key.

    Attributes:
        switches: The transforms that the user turned on or off for all frames.
        exempt_classes: For each transform without a switch, the classes whose labels it would erase. It is not applied
            to a frame that has one of them.
    """

    switches: dict[Transform, bool] = Field(default_factory=dict, exclude_if=not_)
    exempt_classes: dict[Transform, tuple[ClassIndex, ...]] = Field(default_factory=dict, exclude_if=not_)

    def __hash__(self) -> int:
        return hash((frozenset(self.switches.items()), frozenset(self.exempt_classes.items())))

    def __bool__(self) -> bool:
        return bool(self.switches or self.exempt_classes)

    def add_switches(self, switches: dict[Transform, bool]) -> Self:
        """Return these rules with `switches`, which replace any earlier switch or exemption of the same transform."""
        exempt_classes = {name: classes for name, classes in self.exempt_classes.items() if name not in switches}
        return type(self)(switches=self.switches | switches, exempt_classes=exempt_classes)

    def drop_exemptions(self) -> Self:
        """Return these rules with their switches only."""
        return type(self)(switches=self.switches)


NO_RULES = TransformRules()
