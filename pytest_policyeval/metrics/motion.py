"""Measures how far and how smoothly a point moved.

Positions have the shape `(samples, axes)`. They are in metres, and `dt` seconds apart.
"""

import math

import numpy as np

from .trajectory import Floats

_CUT_OFF_HZ = 10.0
_PAD_LEVEL = 4
_AMPLITUDE_THRESHOLD = 0.05
_FILTER_PAD_SECONDS = 0.3
# A path shorter than this, in metres, is a body settling, whose spectrum means nothing.
_STILL = 0.001


def step_lengths(positions: Floats) -> Floats:
    """Return the distance between each two consecutive positions, in metres."""
    return np.asarray(np.linalg.norm(np.diff(positions, axis=0), axis=1))


def spectral_arc_length(positions: Floats, dt: float) -> float | None:
    """Return the SPARC of the speed (Balasubramanian et al., 2015). Nearer to 0 is smoother.

    It is None for a point that stays still.
    """
    speed = step_lengths(positions) / dt
    if len(speed) < 2 or speed.sum() * dt < _STILL:
        return None
    padded_size = 2 ** (math.ceil(math.log2(len(speed))) + _PAD_LEVEL)
    frequencies = np.fft.rfftfreq(padded_size, dt)
    spectrum = np.abs(np.fft.rfft(speed, padded_size))[frequencies <= _CUT_OFF_HZ]
    spectrum /= spectrum.max()
    last_above_threshold = np.flatnonzero(spectrum >= _AMPLITUDE_THRESHOLD)[-1]
    spectrum = spectrum[: last_above_threshold + 1]
    if len(spectrum) < 2:
        return None
    frequency_step = 1 / (len(spectrum) - 1)
    return -float(np.hypot(frequency_step, np.diff(spectrum)).sum())


def average_jerk(positions: Floats, dt: float) -> float | None:
    """Return the mean magnitude of the low-pass filtered jerk in m/s^3, or None for under four samples."""
    jerk = np.diff(positions, 3, axis=0) / dt**3
    if not len(jerk):
        return None
    # The tolerance keeps a period of 0.05 s that was summed from substeps from being filtered.
    if 1 / dt > 2 * _CUT_OFF_HZ * (1 + 1e-9):
        from scipy.signal import butter, filtfilt

        padding = min(len(jerk) - 1, round(_FILTER_PAD_SECONDS / dt))
        numerator, denominator = butter(2, _CUT_OFF_HZ, fs=1 / dt)
        jerk = filtfilt(numerator, denominator, jerk, axis=0, padtype="even", padlen=padding)
    return float(np.linalg.norm(jerk, axis=1).mean())
