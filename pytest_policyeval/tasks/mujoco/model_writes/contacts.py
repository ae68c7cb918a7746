"""Finds writes to a geom that change none of its contacts, because a contact mixes the values of two geoms."""

from collections.abc import Callable, Iterator

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.schema.setup import Notice

from .written import WrittenModel, ignored_write

# For each field of a geom, the field of an explicit pair that replaces it.
_PAIR_FIELDS = {
    "geom_friction": "pair_friction",
    "geom_condim": "pair_dim",
    "geom_solref": "pair_solref",
    "geom_solimp": "pair_solimp",
    "geom_margin": "pair_margin",
    "geom_gap": "pair_gap",
}
# Both geoms' values count in these, whatever their priorities.
_ADDED = ("geom_margin", "geom_gap")
# The least condim at which sliding, torsional and rolling friction act.
_CONDIM_NEEDED = np.array([3, 4, 6])
# Values of mjtFricMix. Older versions of MuJoCo have no such option, and always take the maximum.
_MAXIMUM, _GEOMETRIC, _MINIMUM = range(3)

# Returns a field's value in each episode, from its name.
_Fields = Callable[[str], Array]


def ignored_contact_writes(written: WrittenModel) -> Iterator[Notice]:
    """Yield a notice for each contact field that was written to no effect."""
    # A geom may touch a flex, which is not among its partners here.
    if written.model.nflex:
        return
    for field in _PAIR_FIELDS:
        if written.is_changed(field) and (notice := _check(written, field)):
            yield notice


def _check(written: WrittenModel, field: str) -> Notice | None:
    changed = written.changed(field)
    geoms = np.flatnonzero(changed.any(axis=0)).tolist()
    any_collides = False
    for geom in geoms:
        pairs = _explicit_pairs(written, geom)
        partners = _partners(written, geom, list(pairs))
        after = _mixed(written, written.after, field, geom)
        before = _mixed(written, written.before, field, geom)
        differs = (after != before).any(axis=2)
        for other, pair in pairs.items():
            differs[:, other] = written.changed(_PAIR_FIELDS[field])[:, pair]
        any_collides = any_collides or bool(partners.any())
        ignored = changed[:, geom] & partners.any(axis=1) & ~(differs & partners).any(axis=1)
        if ignored.any():
            row = int(ignored.argmax())
            return _explain(written, field, row, geom, int(partners[row].argmax()))
    # A write to every geom includes the visual ones, and that is harmless.
    if any_collides:
        return None
    return ignored_write(
        f"{field} of {written.label('geom', geoms[0])}",
        "that geom collides with nothing",
        "Write to the body's collision geom, or check contype and conaffinity",
    )


def _explicit_pairs(written: WrittenModel, geom: int) -> dict[int, int]:
    """Return, by the other geom, the explicit pairs that `geom` is in."""
    first, second = written.model.pair_geom1, written.model.pair_geom2
    pairs = np.flatnonzero((first == geom) | (second == geom)).tolist()
    return {int(first[pair] + second[pair]) - geom: pair for pair in pairs}


def _partners(written: WrittenModel, geom: int, paired: list[int]) -> Mask:
    """Return, by episode, the geoms that `geom` can touch."""
    model = written.model
    contype, conaffinity = written.after("geom_contype"), written.after("geom_conaffinity")
    partners: Mask = ((contype[:, [geom]] & conaffinity) | (conaffinity[:, [geom]] & contype)) != 0
    bodies = model.geom_bodyid.astype(np.int64)
    partners &= model.body_weldid[bodies] != model.body_weldid[bodies[geom]]
    # MuJoCo encodes an excluded pair of bodies as one number.
    signatures = (np.minimum(bodies, bodies[geom]) << 16) + np.maximum(bodies, bodies[geom])
    partners &= ~np.isin(signatures, model.exclude_signature)
    partners[:, paired] = True
    # Two slippery feet would slide on each other, but a write to them is meant for the floor.
    outside: Mask = partners & (model.body_rootid[bodies] != model.body_rootid[bodies[geom]])
    if outside.any():
        return outside
    return partners


def _mixed(written: WrittenModel, fields: _Fields, field: str, geom: int) -> Array:
    """Return, by episode and other geom, the numbers that decide this field in a contact with `geom`."""
    others = np.atleast_3d(fields(field))
    own = others[:, [geom]]
    if field in _ADDED:
        return np.asarray(own + others)
    if field == "geom_condim":
        mixed = np.maximum(own, others)
    elif field == "geom_friction":
        rule = _friction_rule(written, fields).reshape(-1, 1, 1)
        smaller = np.minimum(own, others)
        larger = np.maximum(own, others)
        geometric_mean = np.sqrt(abs(own * others))
        mixed = np.select([rule == _MINIMUM, rule == _GEOMETRIC], [smaller, geometric_mean], larger)
    else:
        # The solver's parameters are blended, so a change to either geom's shows.
        mixed = (own + others) / 2
    priority = fields("geom_priority")
    lead = (priority[:, [geom]] - priority)[:, :, None]
    mixed = np.select([lead > 0, lead < 0], [own, others], mixed)
    if field == "geom_friction":
        mixed = mixed * (_mixed(written, fields, "geom_condim", geom) >= _CONDIM_NEEDED)
    return np.asarray(mixed)


def _friction_rule(written: WrittenModel, fields: _Fields) -> Array:
    if hasattr(written.model.opt, "fricmix"):
        return fields("opt.fricmix")
    return np.full(len(fields("geom_priority")), _MAXIMUM)


def _explain(written: WrittenModel, field: str, row: int, geom: int, other: int) -> Notice:
    what = f"{field} of {written.label('geom', geom)}"
    contact = f"its contact with {written.label('geom', other)}"
    if other in _explicit_pairs(written, geom):
        return ignored_write(what, f"{contact} is an explicit pair", f"Write sim.{_PAIR_FIELDS[field]} instead")
    cure = "Write both geoms, or give this one the higher priority in the model"
    priority = written.after("geom_priority")[row]
    if priority[other] > priority[geom]:
        return ignored_write(what, f"{contact} takes the value of that geom, which has the higher priority", cure)
    if field != "geom_friction":
        return ignored_write(what, f"{contact} takes the larger value of the two", cure)
    condim = int(_mixed(written, written.after, "geom_condim", geom)[row, other, 0])
    entries = written.after(field)[row, geom] != written.before(field)[row, geom]
    needed = int(_CONDIM_NEEDED[entries].min())
    if condim < needed:
        cause = f"{contact} has condim {condim}, which leaves out that friction"
        return ignored_write(what, cause, f'Set condim="{needed}" in the model')
    which = "smaller" if _friction_rule(written, written.after)[row] == _MINIMUM else "larger"
    return ignored_write(what, f"{contact} takes the {which} friction of the two", cure)
