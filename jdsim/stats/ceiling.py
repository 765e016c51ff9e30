"""How well any model could match a group of subjects, given how far they differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import Data
from jdsim.core.confounders import once_each
from jdsim.core.entries import for_each
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.equations import alignment
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.forms import Normed
from jdsim.linalg.sharding import compiled
from jdsim.measures.deconfounded import Deconfounded
from jdsim.measures.rsa import DistanceMeasure
from jdsim.stats.records import describe


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class NoiseCeiling:
    """What `noise_ceiling` returns. It also unpacks as `lower, upper`.

    Attributes:
        lower: The mean score of a subject against the mean of the others.
        upper: The mean score of a subject against the mean of all, itself included.
    """

    lower: Float[Array, ""]
    upper: Float[Array, ""]

    __repr__ = describe

    def __iter__(self) -> Iterator[Float[Array, ""]]:
        return iter((self.lower, self.upper))


@on_own_device
def noise_ceiling(subjects: Data, inputs: Data = None, *, measure: Measure) -> NoiseCeiling:
    """Bounds on the mean score that the true model would reach over subjects (Nili et al. 2014).

    Subjects are pooled as the measure compares them: as ranks for Spearman, and otherwise as
    matrices of norm 1. A deconfounded measure pools what the confounder leaves of each. Both bounds
    are NaN if any subject's score is.

    Args:
        subjects: At least two, in a list, a mapping or a stack: features, or with `"precomputed"`
            their matrices, square or condensed.
        inputs: One confounder for all, or one for each subject.
        measure: Of the RSA or the CKA family, as the models were scored with.

    >>> common, *own = jax.random.normal(jax.random.key(0), (5, 40, 6))
    >>> lower, upper = noise_ceiling([common + one for one in own], measure=RSA())
    >>> print(f"{lower:.1f} {upper:.1f}")
    0.2 0.6
    """
    checks.check_measure(measure)
    if not measure.traits.from_cosine:
        raise ValueError(f"{measure} has no mean of several layers. Use the RSA or the CKA family.")
    named = dict(subjects if isinstance(subjects, Mapping) else enumerate(subjects))
    if len(named) < 2:
        raise ValueError(f"a noise ceiling needs at least 2 subjects, but got {len(named)}.")
    confounders = for_each(
        inputs if measure.deconfounded else None, "inputs", "subjects", list(named)
    )
    pairs = zip(named.items(), confounders, strict=True)
    given = [checks.Operand(f"subjects[{key!r}]", x, *own) for (key, x), own in pairs]
    ready, mask = checks.operands(measure, given, None)
    shared = once_each(lambda z: steps.prepare_inputs(measure, z, mask), (o.inputs for o in ready))
    prepared = [steps.prepare(measure, o.data, z, mask) for o, z in zip(ready, shared, strict=True)]
    return _bounds(measure, prepared)


@compiled(0)
def _bounds(measure: Measure, subjects: list[Prepared]) -> NoiseCeiling:
    defined = jnp.array([subject.defined for subject in subjects]).all()
    count = len(subjects)
    pools = jnp.stack([1 - jnp.eye(count), jnp.ones((count, count))])
    values, from_cosine = [subject.value for subject in subjects], measure.traits.from_cosine
    assert from_cosine
    plain = measure.measure if isinstance(measure, Deconfounded) else measure
    if isinstance(plain, DistanceMeasure):
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *values)
        defined &= stack.pattern is None or (stack.pattern == stack.pattern[0]).all()

        def against_mean(one: Normed, pool: Float[Array, " m"]) -> Float[Array, ""]:
            return alignment(one, plain.mean_of(stack, pool))

        cosines = jax.lax.map(lambda p: jax.lax.map(lambda a: against_mean(*a), (stack, p)), pools)
    else:
        # The cosine with a mean of matrices follows from the cosines between them.
        among = jnp.array([[alignment(a, b) for b in values] for a in values])
        norms = jnp.sqrt(jnp.sum(pools[..., None] * among * pools[..., None, :], axis=(2, 3)))
        cosines = jnp.sum(pools * among, axis=2) / norms
    return NoiseCeiling(*jnp.where(defined, from_cosine(cosines).mean(1), jnp.nan))
