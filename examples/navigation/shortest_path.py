"""The exact shortest path among round obstacles: straight tangents, joined by arcs. Points are complex numbers."""

import cmath
import itertools
import math


def shortest_path(start, heading, goal, centres, radius):
    """Its length and its total turning, the first turn from `heading` included.

    The start, the circles and the goal must come in order along x, with no two overlapping in x. The shortest path
    then meets the circles in that order, so it is enough to try going left of, right of or clear of each.
    """
    start, goal, centres = complex(*start), complex(*goal), [complex(*centre) for centre in centres]
    paths = []
    for sides in itertools.product((-radius, 0, radius), repeat=len(centres)):
        circles = [(centre, side) for centre, side in zip(centres, sides, strict=True) if side]
        lines = [tangent(*a, *b) for a, b in itertools.pairwise([(start, 0), *circles, (goal, 0)])]
        if any(distance(centre, *line) < radius - 1e-9 for line in lines for centre in centres):
            continue
        directions = [cmath.phase(end - begin) for begin, end in lines]
        turns = zip(circles, itertools.pairwise(directions), strict=True)
        arcs = sum(math.copysign(1, side) * (after - before) % math.tau for (_, side), (before, after) in turns)
        length = sum(abs(end - begin) for begin, end in lines) + radius * arcs
        paths.append((length, abs(math.remainder(directions[0] - heading, math.tau)) + arcs))
    return min(paths)


def tangent(a, radius_a, b, radius_b):
    """The ends of the line from one circle to the next. A radius is positive where the circle is on the left."""
    direction = cmath.phase(b - a) - math.asin((radius_b - radius_a) / abs(b - a))
    right = cmath.rect(1, direction - math.pi / 2)
    return a + radius_a * right, b + radius_b * right


def distance(point, begin, end):
    """From a point to a line segment."""
    share = min(1, max(0, ((point - begin) / (end - begin)).real))
    return abs(begin + share * (end - begin) - point)
