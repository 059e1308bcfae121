"""The capsule settings file: energy per operation, frame rate, and the policies that the firmware allows."""

from operator import not_
from pathlib import Path
from typing import Annotated

from pydantic import Field

from nas.settings import Count, Number, Settings, load_settings

_NonNegative = Annotated[Number, Field(ge=0)]
_Positive = Annotated[Number, Field(gt=0)]


class StateSettings(Settings):
    """The energy per frame in one policy state, for example at another resolution. None uses the capsule's value."""

    capture_uj: _NonNegative | None = None
    transmit_uj: _NonNegative | None = None


class ZoneSettings(StateSettings):
    """A state before, in or after the small intestine.

    With `send_interval`, the state sends every flagged frame and every `send_interval`-th normal frame (triage).
    """

    send_interval: Annotated[Count, Field(ge=1, le=1_000_000)] | None = Field(default=None, exclude_if=not_)


class OutsideSettings(ZoneSettings):
    """A state outside the small intestine, where only frames that the network classifies are captured."""

    send: bool = False


class AlertSettings(StateSettings):
    """The state with a raised frame rate that follows an anomaly alarm."""

    rate_factor: Annotated[Number, Field(ge=1)] = 2
    frames: tuple[Annotated[Count, Field(ge=0, le=1_000_000)], ...] = (2, 4, 8, 16)  # candidate durations
    max_energy_share: _NonNegative = 0.05


class Capsule(Settings):
    """The hardware model that a replay uses."""

    capture_uj: _NonNegative
    transmit_uj: _NonNegative  # including compression
    idle_mw: _NonNegative
    battery_j: _Positive
    seconds_per_frame: _Positive
    study_hours: _Positive = 8  # the duration of a real study, for which the battery must last
    device_seconds_per_frame: dict[str, _Positive] = Field(default_factory=dict)
    strides: tuple[Annotated[Count, Field(ge=1, le=1_000_000)], ...] = Field((1, 2, 4, 8, 16, 32), min_length=1)
    send_alarms: bool = True
    before: OutsideSettings = Field(default_factory=OutsideSettings)
    inside: ZoneSettings = Field(default_factory=ZoneSettings)
    after: OutsideSettings = Field(default_factory=OutsideSettings)
    alert: AlertSettings = Field(default_factory=AlertSettings)

    @property
    def send_intervals(self) -> tuple[int | None, int | None, int | None]:
        """The `send_interval` of the states before, inside and after the small intestine; None where it is not set."""
        return self.before.send_interval, self.inside.send_interval, self.after.send_interval

    @property
    def frame_period_ms(self) -> float:
        """The time between two frames in ms, within which an inference must finish."""
        return 1000 * self.seconds_per_frame

    def get_frame_interval_s(self, device: str) -> float:
        """Return the seconds between recorded frames of the capsule system `device`, ignoring its case.

        A system that is not in `device_seconds_per_frame` gets `seconds_per_frame`.
        """
        intervals_s = {name.casefold(): seconds for name, seconds in self.device_seconds_per_frame.items()}
        return intervals_s.get(device.casefold(), self.seconds_per_frame)

    def get_frame_energy_uj(self, state: StateSettings) -> tuple[float, float]:
        """Return the energy to capture one frame in `state`, and the energy to transmit it.

        Both are in µJ. A value that `state` leaves as None is the capsule's.
        """
        return (
            self.capture_uj if state.capture_uj is None else state.capture_uj,
            self.transmit_uj if state.transmit_uj is None else state.transmit_uj,
        )

    def compute_battery_hours(self, inference_uj: float = 0) -> float:
        """Return the battery life if every frame is captured, classified for `inference_uj` µJ, and sent."""
        return self._convert_to_hours(self._idle_uj + sum(self.get_frame_energy_uj(self.inside)) + inference_uj)

    def compute_max_battery_hours(self, inference_uj: float, *, has_zones: bool) -> float:
        """Return an upper bound on the battery life of a network that takes `inference_uj` µJ per inference.

        The bound assumes the longest stride, no alarm, and the state that takes the least energy. `has_zones` is
        whether the network locates the small intestine; otherwise the capsule is always in the state `inside`.
        """
        return self._convert_to_hours(self._compute_min_frame_uj(has_zones) + inference_uj / max(self.strides))

    def compute_max_inference_uj(self, battery_hours: float, *, has_zones: bool) -> float:
        """Return the µJ per inference at which `compute_max_battery_hours` equals `battery_hours`, for `has_zones`.

        The result is 0 or negative if no network can last that long.
        """
        frame_budget_uj = self.battery_j * 1e6 * self.seconds_per_frame / (3600 * battery_hours)
        return (frame_budget_uj - self._compute_min_frame_uj(has_zones)) * max(self.strides)

    @property
    def _idle_uj(self) -> float:
        """The idle energy of one frame period, in µJ."""
        return self.idle_mw * self.frame_period_ms

    def _convert_to_hours(self, frame_uj: float) -> float:
        """Return the battery life at a mean energy of `frame_uj` µJ per frame period."""
        return self.battery_j * 1e6 / max(frame_uj, 1e-6) * self.seconds_per_frame / 3600

    def _compute_min_frame_uj(self, has_zones: bool) -> float:
        """Return the lowest mean energy per frame period of any state, in µJ, without the inference.

        Unless `has_zones` is true, only the state `inside` is reachable.
        """
        classified_fraction = 1 / max(self.strides)
        energies_uj = []
        for state in (self.before, self.inside, self.after) if has_zones else (self.inside,):
            if state.send_interval:
                sent_fraction = 1 / state.send_interval
            else:
                sent_fraction = state.send * classified_fraction if isinstance(state, OutsideSettings) else 1
            capture_uj, transmit_uj = self.get_frame_energy_uj(state)
            energies_uj.append(capture_uj * max(classified_fraction, sent_fraction) + transmit_uj * sent_fraction)
        return self._idle_uj + min(energies_uj)


def load_capsule(name: str | Path = "research_capsule") -> Capsule:
    """Read the capsule with the path or built-in `name`. Raise `UserError` if it is missing or invalid."""
    return load_settings(Capsule, "capsule", name)
