"""What a measure's `prepare` and `prepare_inputs` return."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax

from jdsim.core.arguments import Checked
from jdsim.core.confounders import Confounders
from jdsim.linalg.normalize import Flag, Mask


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """One representation, ready to be compared. An opaque pytree.

    Every array in it is finite, so that a bad layer cannot reach another's gradient.
    """

    # What the measure's `embed` made of it.
    value: Any
    # False where the score is NaN.
    defined: Flag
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
    # The rows of the data it came from, and the flattened columns of all its members.
    shape: tuple[int, ...] = field(metadata={"static": True})
    # Equal for measures that prepare inputs in the same way.
    kind: Hashable = field(metadata={"static": True})


# A confounder once it has been checked.
Inputs = Checked | Confounders | PreparedInputs | None
