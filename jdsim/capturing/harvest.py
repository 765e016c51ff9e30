"""Get values out of a JAX function, also from inside its scans, remats, jits and vmaps.

A value that is stored from inside one of those is a leaked tracer, and Flax's own collections
come out only if the model's author arranged for it. So values are tagged while the function is
traced, and its jaxpr is then run with the tagged values as further outputs.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# From a tag's label and value to what is kept of it, or None.
Keep = Callable[[Any, Array], Array | None]
Kept = list[tuple[Any, Array]]

_tag = core.Primitive("jdsim_tag")
_tag.def_impl(lambda x, label: x)
_tag.def_abstract_eval(lambda x, label: x)
mlir.register_lowering(_tag, lambda context, x, label: [x])
ad.primitive_jvps[_tag] = lambda xs, tangents, label: (tag(xs[0], label), tangents[0])
batching.primitive_batchers[_tag] = lambda xs, axes, label: (
    tag(jax.numpy.moveaxis(xs[0], axes[0], 0), label),
    0,
)


def tag(x: Array, label: Hashable) -> Array:
    """The identity, which `harvest` can find."""
    return _tag.bind(x, label=label)


def harvest(program: Any, keep: Keep, arguments: Sequence[Any] = ()) -> tuple[list[Any], Kept]:
    """Run a jaxpr, closed or not. Returns its results, and its tags in the order of execution."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    kept: Kept = []

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        with equation.ctx.manager:
            if _kind(equation) in _RULES and any(tags([equation])):
                outputs, found = _RULES[_kind(equation)](equation, inputs, keep)
                kept += found
            else:
                result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
                outputs = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), kept


def tags(equations: Sequence[core.JaxprEqn]) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The label and shape of each tag in them, at any depth."""
    for equation in flattened(equations):
        if equation.primitive is _tag:
            yield equation.params["label"], equation.outvars[0].aval.shape  # type: ignore[attr-defined]


def flattened(equations: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Each equation, followed by those inside it."""
    for equation in equations:
        yield equation
        for jaxpr in core.jaxprs_in_params(_parameters(equation)):
            yield from flattened(jaxpr.eqns)


# Under `jax_remat3`, a remat is an object inside a general primitive, with parameters of its own.


def _kind(equation: core.JaxprEqn) -> str:
    inside = equation.params.get("_prim")
    return equation.primitive.name if inside is None else type(inside).__name__


def _parameters(equation: core.JaxprEqn) -> dict[str, Any]:
    return getattr(equation.params.get("_prim"), "params", equation.params)


def _run_tag(equation: core.JaxprEqn, inputs: list[Any], keep: Keep) -> tuple[list[Any], Kept]:
    label = equation.params["label"]
    value = keep(label, jax.numpy.asarray(inputs[0]))
    return inputs, [] if value is None else [(label, value)]


def _run_jit(equation: core.JaxprEqn, inputs: list[Any], keep: Keep) -> tuple[list[Any], Kept]:
    return harvest(equation.params["jaxpr"], keep, inputs)


class _Body:
    """An equation's jaxpr as a function of arrays alone. The labels come out by the side."""

    def __init__(self, equation: core.JaxprEqn, keep: Keep) -> None:
        self._program, self._keep = _parameters(equation)["jaxpr"], keep
        self.labels: list[Any] = []

    def __call__(self, arguments: list[Any]) -> tuple[list[Any], list[Array]]:
        outputs, kept = harvest(self._program, self._keep, arguments)
        self.labels = [label for label, _ in kept]
        return outputs, [value for _, value in kept]


def _run_remat(equation: core.JaxprEqn, inputs: list[Any], keep: Keep) -> tuple[list[Any], Kept]:
    body = _Body(equation, keep)
    outputs, values = jax.checkpoint(body, policy=_parameters(equation)["policy"])(inputs)
    return outputs, list(zip(body.labels, values, strict=True))


def _run_scan(equation: core.JaxprEqn, inputs: list[Any], keep: Keep) -> tuple[list[Any], Kept]:
    body, inner = _Body(equation, keep), equation.params["jaxpr"]
    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        # JAX versions record these counts in different parameters, so read them from the shapes.
        return sum(a.aval.shape == b.shape for a, b in zip(outside, inside, strict=True))

    carried = unstacked(equation.outvars, inner.out_avals)
    first_stacked = unstacked(equation.invars, inner.in_avals)
    constants = inputs[: first_stacked - carried]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
        outputs, values = body([*constants, *carry, *xs])
        return outputs[:carried], (outputs[carried:], values)

    start, xs = inputs[len(constants) : first_stacked], inputs[first_stacked:]
    carry, stacked = jax.lax.scan(step, start, xs, **options)
    ys, stacks = stacked
    steps = range(options["length"])[:: -1 if options["reverse"] else 1]
    labelled = list(zip(body.labels, stacks, strict=True))
    return [*carry, *ys], [(label, stack[i]) for i in steps for label, stack in labelled]


_RULES = {
    _tag.name: _run_tag,
    "jit": _run_jit,
    "remat2": _run_remat,
    "RematTraced": _run_remat,
    "scan": _run_scan,
}
