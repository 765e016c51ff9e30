"""Confounders as Grams, and which of them one layer is regressed on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.confounders import Confounders
from jdsim.linalg.forms import Form
from jdsim.linalg.psd_lowrank import InputBasis, input_basis
from jdsim.linalg.regression import mixture, slopes


class InputGrams(NamedTuple):
    """One confounder's Gram, or `Confounders` of them, and a basis that layers can share."""

    grams: Form | Confounders
    basis: InputBasis | None

    @classmethod
    def of(cls, grams: Any, needs_basis: bool) -> "InputGrams":
        # Each layer has its own mixture of several, so those have no basis in common.
        is_shared = needs_basis and not isinstance(grams, Confounders)
        return cls(grams, input_basis(grams) if is_shared else None)


def confounder_of(
    k: Form, confounder: Any, as_fitted: Callable[[Form], Form], *, non_negative: bool
) -> tuple[Form, Float[Array, " members"]]:
    """The one matrix to regress `k` on, and each member's weight in it.

    Of several that is their fitted mixture, on which the slope is 1. So all routes take it as they
    take a single confounder. `as_fitted` applies the centring that the fit has.
    """
    if not isinstance(confounder, Confounders):
        return confounder, jnp.ones(1)
    members: Sequence[Form] = confounder.members
    weights = slopes(as_fitted(k), list(map(as_fitted, members)), non_negative=non_negative)
    return mixture(members, weights), weights
