"""The key under which a store keeps a representation: a checksum of all that decides its scores."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data
from jdsim.core.checksum import checksum
from jdsim.core.costs import Sizes
from jdsim.core.options import Attributes, is_ours, options
from jdsim.core.protocol import Protocol, scoring_options
from jdsim.measures.cka import CKA

# A program may branch on shapes, so `program_of` traces a tall pair, a wide pair and a mixed one.
_PROBE_ROWS = 32
_PROBE_WIDTHS = (8, 8), (64, 64), (8, 64)
# What these call runs outside the traced program.
_CALLBACKS = {"pure_callback", "io_callback"}

_PROGRAM = jax.make_user_context("")


def key_for(
    measure: Protocol, precision: str | float, sizes: Sizes, x: Checked, inputs: str
) -> str:
    """`inputs` is the `confounder_checksum`."""
    described = effective(options(measure))
    marks = [] if precision == "exact" else [precision]
    marks += ["debiased slope"] if has_debiased_slope(described) else []
    for part in _users_parts(measure):
        # `Deconfounded` hands its measure at most n columns.
        p = sizes.p if part is measure else min(sizes.n, sizes.p)
        like, z = (_shape(part, sizes.n, width, sizes.dtype) for width in (p, max(sizes.p0, 1)))
        jaxpr = _cached_scores.trace(_without_costs(part), like, like, z).jaxpr
        marks += [_storable_checksum(jaxpr, type(part).__name__)]
    text = json.dumps([described, sizes.dtype.name, checksum(x), inputs, *marks], sort_keys=True)
    return checksum(text)


def confounder_checksum(measure: Protocol, inputs: Data, name: str) -> str:
    return checksum(checks.confounder(measure, inputs, name)) if measure.deconfounded else ""


def effective(described: Attributes) -> Attributes:
    """A measure's options, with dCKA's intercept off where the Grams have a mean of 0 anyway."""
    is_dcka = described["measure"] == "DCKA" and "implementation" not in described
    if is_dcka and (described["kernel"] == "linear" or described["debiased"]):
        return described | {"intercept": 0}
    return described


def has_debiased_slope(described: Attributes) -> bool:
    """Whether these options are of `Deconfounded(CKA(debiased=True))`.

    jdsim 0.1.0 stored other scores under them, from the ordinary slope.
    """
    return described.get("option_measure") == json.dumps(options(CKA(debiased=True)))


def program_of(measure: Protocol) -> str:
    """A checksum of what a user's measure computes now, whatever the data. Empty for jdsim's."""
    found = []
    for part in map(_without_costs, _users_parts(measure)):
        for widths in _PROBE_WIDTHS:
            n = max(_PROBE_ROWS, part.min_rows)
            shapes = [_shape(part, n, width, np.dtype("float32")) for width in (*widths, 4)]
            try:
                # A new function, since JAX remembers the traces of one that it has seen.
                found += [
                    _program_checksum(jax.make_jaxpr(functools.partial(_scores, part))(*shapes))
                ]
            except Exception:  # It need not take these shapes: a key traces the real ones too.
                found += ["refused"]
    return checksum(" ".join(found))[:16] if found else ""


def as_written_now(measure: Protocol) -> contextlib.AbstractContextManager:
    """In this context, `jit` reuses nothing that it compiled before the measure's code was edited.

    Otherwise a notebook that reloads a module would store the old code's scores under new keys.
    """
    program = program_of(measure)
    return _PROGRAM(program) if program else contextlib.nullcontext()


def _users_parts(value: Any) -> list[Protocol]:
    """The measure if a user wrote it, and otherwise any such measures among its options."""
    if isinstance(value, Protocol):
        if not is_ours(type(value)):
            return [value]
        value = tuple(scoring_options(value).values())
    return [part for one in value for part in _users_parts(one)] if type(value) is tuple else []


def _without_costs(measure: Protocol) -> Protocol:
    scoring = scoring_options(measure)
    costs = {f.name: f.default for f in fields(measure) if f.name not in scoring}
    changed: dict[str, Any] = {k: v for k, v in costs.items() if getattr(measure, k) != v}
    return replace(measure, **changed) if changed else measure


def _shape(measure: Protocol, n: int, p: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((n, n if measure.data_kind.is_square else p), dtype)


def _scores(measure: Protocol, x: jax.Array, y: jax.Array, inputs: jax.Array) -> Any:
    confounder = measure.embed_inputs(inputs, None)[0] if measure.deconfounded else None
    a, b = (measure.embedded(layer, confounder).value for layer in (x, y))
    return measure.score(a, b), measure.score(b, a)


_cached_scores = jax.jit(_scores, static_argnums=0)


@functools.lru_cache(maxsize=64)
def _storable_checksum(jaxpr: Any, name: str) -> str:
    if any(eqn.primitive.name in _CALLBACKS for inner in _nested(jaxpr) for eqn in inner.eqns):
        raise ValueError(
            f"{name} calls back into Python, where a store cannot see an edit, and might return "
            "stale scores. Write embed and score in JAX, or leave store out."
        )
    return _program_checksum(jaxpr)


def _program_checksum(jaxpr: Any) -> str:
    """Of a program's text, less memory addresses, and of its constants, which the text omits."""
    constants = []
    for inner in _nested(jaxpr):
        used = [*(v for eqn in inner.eqns for v in eqn.invars), *inner.outvars]
        constants += [
            *getattr(inner, "consts", ()),
            *(v.val for v in used if isinstance(v, Literal)),
        ]
    parts = [re.sub(r"0x[0-9a-fA-F]+", "", str(jaxpr)), *(checksum(_array(c)) for c in constants)]
    return checksum("\n".join(parts))


def _nested(jaxpr: Any) -> Iterator[Any]:
    """A program, and those inside its calls, loops and branches, each with its constants."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for value in jax.tree.leaves(equation.params):
            if hasattr(value, "eqns"):
                yield from _nested(value)


def _array(constant: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant)
