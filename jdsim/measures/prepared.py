"""What a measure's `prepare` and `prepare_inputs` return."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array, Float

from jdsim.linalg.forms import Form
from jdsim.linalg.normalize import Flag, Mask
from jdsim.measures.arguments import Checked


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """One representation, ready to be compared. An opaque pytree.

    Every array in it is finite, so that a bad layer cannot reach another's gradient.
    """

    form: Form
    # 1 / ‖form‖, or 0 where the score is undefined.
    weight: Float[Array, ""]
    # False if the data held NaN or inf.
    finite: Flag
    rows: int = field(metadata={"static": True})
    # Equal for measures that give the same scores.
    kind: Hashable = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PreparedInputs:
    """A confounder, ready for any number of representations. An opaque pytree."""

    content: Any
    finite: Flag
    mask: Mask
    # Rows and flattened columns of the data it came from.
    shape: tuple[int, ...] = field(metadata={"static": True})
    # Equal for measures that prepare inputs in the same way.
    kind: Hashable = field(metadata={"static": True})


Confounder = Checked | PreparedInputs | None
