"""`Measure`: the protocol, and the ways to call a measure."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import Data
from jdsim.core.matrices import by_subject
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.core.protocol import Protocol
from jdsim.linalg.devices import on_own_device

_NOT_FOR_OVERRIDING = {"__call__", "prepare", "prepare_inputs", "compare"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Measure(Protocol):
    """A similarity measure with its options: frozen, hashable, and usable as a static argument.

    To write one, extend this class as a frozen dataclass with `embed` and `score`, both in JAX. It
    then works everywhere that jdsim's own measures do. NaN or inf in the data gives NaN, and so
    does a constant layer or an embedding that holds NaN. Set `symmetric = True` if swapping x and y
    changes nothing, which halves the work on a table. Options may be numbers, text, `None`, other
    measures, or tuples of those.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A mixin can override them too.
        if overridden := [
            a for a in _NOT_FOR_OVERRIDING if getattr(cls, a) is not vars(Measure)[a]
        ]:
            raise TypeError(
                f"{cls.__name__} overrides {min(overridden)}, which pairwise, sweep and the "
                "statistics never call. To change the scores, override embed or score."
            )

    @on_own_device
    def __call__(
        self, x: Data, y: Data, inputs: Data = None, inputs_y: Data = None, *, mask: Data = None
    ) -> Float[Array, "*subjects"]:
        """The score of one pair. A plain measure ignores the inputs.

        A stack of precomputed matrices gives a score for each. Two stacks are matched in order.
        """
        if pairs := by_subject(self.data_kind, x, y):
            return jnp.stack([self(a, b, inputs, inputs_y, mask=mask) for a, b in pairs])
        return steps.score_pair(self, *checks.pair(self, x, y, inputs, inputs_y, mask))[0]

    @on_own_device
    def prepare_inputs(self, inputs: Data, *, mask: Data = None) -> PreparedInputs | None:
        """Prepare a confounder once, to pass wherever inputs go. `None` for a plain measure.

        It remembers `mask`, which then applies to every representation prepared with it.
        """
        if not self.deconfounded:
            return None
        return steps.prepare_inputs(self, *checks.inputs_alone(self, inputs, mask))

    @on_own_device
    def prepare(self, x: Data, inputs: Data = None, *, mask: Data = None) -> Prepared:
        """Do all the work that depends on `x` alone. `inputs` may be raw or prepared."""
        (ready,), mask = checks.operands(self, [checks.Operand("x", x, "inputs", inputs)], mask)
        return steps.prepare(self, ready.data, ready.inputs, mask)

    def compare(self, a: Prepared, b: Prepared) -> Float[Array, ""]:
        """The score of two representations that this measure prepared on the same rows."""
        checks.comparable(self, a=a, b=b)
        return steps.compare(self, a, b)
