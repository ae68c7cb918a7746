"""The Warp kernels with which a `RowKeeper` works on masks of rows."""

# Warp compiles these functions by rules of its own, which its type information does not describe.
# mypy: disable-error-code="misc,untyped-decorator"

import mujoco
import warp as wp

wp.set_module_options({"enable_backward": False})

_HUGE = wp.constant(float(mujoco.mjMAXVAL))


@wp.kernel
def invert(rows: wp.array[wp.bool], others: wp.array[wp.bool]) -> None:
    row = wp.tid()
    others[row] = not rows[row]


@wp.kernel
def add_rows(rows: wp.array[wp.bool], total: wp.array[wp.bool]) -> None:
    row = wp.tid()
    if rows[row]:
        total[row] = True


@wp.kernel
def mark_bad_rows(values: wp.array2d[float], bounds: wp.array2d[float], bad: wp.array[wp.bool]) -> None:
    """Mark the rows that hold a NaN, or a number that is huge even after it is clamped."""
    row, column = wp.tid()
    value = values[row, column]
    if wp.isnan(value) or wp.abs(wp.clamp(value, bounds[0, column], bounds[1, column])) > _HUGE:
        bad[row] = True


@wp.kernel
def copy_rows(rows: wp.array[wp.bool], source: wp.array2d[wp.uint8], target: wp.array2d[wp.uint8]) -> None:
    row, column = wp.tid()
    if rows[row]:
        target[row, column] = source[row, column]
