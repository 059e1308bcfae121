"""Generating the decoder's C99 sources from the templates in `c/` and one policy's parameters."""

from importlib.resources import files
from string import Template

import numpy as np
from numpy.typing import NDArray

from nas.temporal import forward_filter
from nas.temporal.decoder import find_small_intestine
from nas.temporal.policy import Policy

_DISABLED_ALARM_THRESHOLD = 256  # no difference of two int8 logits reaches it


def render_decoder_sources(policy: Policy) -> dict[str, str]:
    """Return `nas_decoder.h` and `nas_decoder.c` for `policy`, by name. Only numbers are inserted, never user text."""
    parameters = policy.decoder.to_tables()._asdict() if policy.decoder else {}
    constants = {
        "FRACTION_ONE": forward_filter.FRACTION_ONE,
        "FACTOR_ONE": forward_filter.FACTOR_ONE,
        "MAX_AGE": forward_filter.MAX_AGE,
        "LOGIT_GAP_BITS": forward_filter.LOGIT_GAP_BITS,
        "CHANGE_UNIT": forward_filter.CHANGE_UNIT,
        "PRIOR_CHANGES": forward_filter.PRIOR_CHANGES,
        "MAX_CHANGES": forward_filter.MAX_CHANGES,
        "MIN_RATE_SCALE": forward_filter.MIN_RATE_SCALE,
    }
    for name in ("resample_probability", "change_rate", "decay_frames") if policy.decoder else ():
        constants[name.upper()] = parameters.pop(name)
    substitutions = {
        "settings": _format_settings(policy),
        "constants": "\n".join(f"#define {name} UINT32_C({value})" for name, value in constants.items()),
        "tables": "\n\n".join(_format_table(name, values) for name, values in parameters.items()),
    }
    return {
        name: Template((files("nas.temporal") / "c" / name).read_text(encoding="utf-8")).substitute(substitutions)
        for name in ("nas_decoder.h", "nas_decoder.c")
    }


def _format_settings(policy: Policy) -> str:
    """Return the C `#define NAS_*` lines for the organ count, stride, thresholds and send rules of `policy`.

    Without an anomaly threshold, `NAS_ALARM_THRESHOLD` is a value that no margin reaches.
    """
    organs = policy.decoder.organs if policy.decoder else ()
    target = find_small_intestine(organs)
    alarm_threshold = _DISABLED_ALARM_THRESHOLD if policy.anomaly_threshold is None else policy.anomaly_threshold
    settings = [
        ("DECODER_ORGANS", len(organs), "the length of organ_logits; 0 if the network has no organ task"),
        ("SMALL_INTESTINE", f"({-1 if target is None else target})", "its index in organ_logits; -1 if it is absent"),
        ("DECODER_STRIDE", policy.stride, "steps per inference; the tables are fitted to this value"),
        ("BELIEF_ONE", f"UINT32_C({forward_filter.BELIEF_ONE})", "a probability of 1"),
        ("SEND_THRESHOLD", policy.threshold, "the lowest belief in the small intestine at which to send"),
        ("ALARM_THRESHOLD", f"({alarm_threshold})", "on anomaly_logits[1] - anomaly_logits[0]"),
        ("ALERT_FRAMES", policy.alert_frames, "steps in NAS_STATE_ALERT after an alarm"),
        ("SEND_ALARMS", int(policy.send_alarms), "send a frame that raises an alarm, in any organ"),
        ("SEND_BEFORE", int(policy.send_before), "send the frames captured before the small intestine"),
        ("SEND_AFTER", int(policy.send_after), "send the frames captured after the small intestine"),
    ]
    for zone, interval in zip(("BEFORE", "INSIDE", "AFTER"), policy.send_intervals, strict=True):
        settings.append((f"SEND_INTERVAL_{zone}", interval or 0, "unless 0, send alarms and every N-th normal frame"))
    return "\n".join(f"#define {f'NAS_{name} {value}':<38}/* {comment} */" for name, value, comment in settings)


def _format_table(name: str, values: NDArray[np.int64]) -> str:
    """Return the C definition of a `static const uint32_t` array `name`, with the shape and contents of `values`."""
    shape = "".join(f"[{size}]" for size in values.shape)
    text = np.array2string(values, max_line_width=116, separator=", ", threshold=values.size, prefix="    ")
    return f"static const uint32_t {name}{shape} =\n    {text.translate(str.maketrans('[]', '{}'))};"
