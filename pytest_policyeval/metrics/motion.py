"""How far and how smoothly a point moved. Positions are `(samples, axes)` in metres, `dt` seconds apart."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_CUT_OFF_HZ = 10.0
_PAD_LEVEL = 4
_AMPLITUDE_THRESHOLD = 0.05
_FILTER_PAD_SECONDS = 0.3
# A path shorter than this, in metres, is a body settling, whose spectrum means nothing.
_STILL = 0.001


def step_lengths(positions: Floats) -> Floats:
    return np.asarray(np.linalg.norm(np.diff(positions, axis=0), axis=1))


def spectral_arc_length(positions: Floats, dt: float) -> float | None:
    """SPARC of the speed (Balasubramanian et al., 2015): nearer to 0 is smoother. None for a point that stays still."""
    speed = step_lengths(positions) / dt
    if len(speed) < 2 or speed.sum() * dt < _STILL:
        return None
    size = 2 ** (math.ceil(math.log2(len(speed))) + _PAD_LEVEL)
    spectrum = np.abs(np.fft.rfft(speed, size))[np.fft.rfftfreq(size, dt) <= _CUT_OFF_HZ]
    spectrum /= spectrum.max()
    spectrum = spectrum[: np.flatnonzero(spectrum >= _AMPLITUDE_THRESHOLD)[-1] + 1]
    return -float(np.hypot(1 / (len(spectrum) - 1), np.diff(spectrum)).sum()) if len(spectrum) > 1 else None


def average_jerk(positions: Floats, dt: float) -> float | None:
    """In m/s^3. None for fewer than four samples."""
    jerk = np.diff(positions, 3, axis=0) / dt**3
    if not len(jerk):
        return None
    # The slack keeps a period of 0.05 s, summed from substeps, on the unfiltered side.
    if 1 / dt > 2 * _CUT_OFF_HZ * (1 + 1e-9):
        from scipy.signal import butter, filtfilt

        padding = min(len(jerk) - 1, round(_FILTER_PAD_SECONDS / dt))
        jerk = filtfilt(*butter(2, _CUT_OFF_HZ, fs=1 / dt), jerk, axis=0, padtype="even", padlen=padding)
    return float(np.linalg.norm(jerk, axis=1).mean())
