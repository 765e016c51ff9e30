"""The four evaluations of Cui et al. (2022, section 4), as functions of labelled scores.

They take what `sweep(..., match="layer")` returns, for any models and measure, joined with
`xarray.concat` where they need further dims. NaN cells are left out, and `count` says how many
cases each result rests on. A result with no case is NaN.
"""

from collections.abc import Hashable, Mapping
from typing import Literal

import numpy as np
import scipy.stats
import xarray
from jaxtyping import Float

from jdsim.core.arguments import check_choice
from jdsim.core.draws import check_level
from jdsim.stats.labelled import labels, mean_and_error, pairs_by, require_dims, select
from jdsim.stats.null import null_for

_STANDARD_ERRORS = 1.96  # of Eq. 13
# Two points correlate by ±1, whatever they are.
_MIN_RANKED = 3
# Gaps above and below the reference should tie, though they round differently.
_GAP_DECIMALS = 10


def detection(
    real: xarray.DataArray,
    null: xarray.DataArray,
    *,
    level: float = 0.95,
    bound: Literal["percentile", "mean"] = "percentile",
) -> xarray.Dataset:
    """The share of real pairs of networks that score above random ones, by layer (section 4.1).

    The paper's bound is "the upper bound of the 95% CI" of the null, which can be read in two ways.
    A tie is not above it.

    Args:
        real, null: Scores over `layer`. Every other dim counts as pairs, so set to NaN the cells
            in which a model meets itself or a pair comes again.
        level: That of the two-sided interval whose upper end is the bound.
        bound: `"percentile"` is the 97.5th percentile of the null scores, interpolated linearly.
            `"mean"` is their mean plus 1.96 standard errors, as in Eq. 13. That asks only whether a
            pair is above the average random one: with many pairs, nearly half of those pass too.

    Returns:
        `share`, its binomial `standard_error` given the bound, `bound` and `count`, over `layer`.

    >>> real = xarray.DataArray([[0.9, 0.8, 0.7, 0.2]], {"layer": ["conv"]}, ("layer", "seed"))
    >>> null = xarray.DataArray([[0.1, 0.5, 0.3]], {"layer": ["conv"]}, ("layer", "seed"))
    >>> print(detection(real, null).share.item())
    0.75
    """
    check_level(level)
    check_choice("bound", bound, ("percentile", "mean"))
    pairs = pairs_by(real, "real", "layer")
    random_pairs = null_for(real, null)
    if bound == "percentile":
        # One score has no spread, and a layer of NaN alone would make NumPy warn.
        usable = random_pairs.count("draw") > 1
        upper = random_pairs.where(usable, 0).quantile((1 + level) / 2, "draw").where(usable)
        upper = upper.drop_vars("quantile")
    else:
        mean, error = mean_and_error(random_pairs, ["draw"])
        upper = mean + scipy.stats.norm.ppf((1 + level) / 2) * error
    return _share(pairs - upper, ["draw"]).assign(bound=upper)


def consistency(
    scores: xarray.DataArray, *, noise: Hashable = "noise", domain: Hashable = "domain"
) -> xarray.Dataset:
    """How often less noise scores higher than more, across domains (section 4.2, Eq. 13).

    A case counts if μ - 1.96σ at one noise level exceeds μ + 1.96σ at the next, for the mean μ
    over domains and its standard error σ: the sample deviation over √domains. Both levels use
    the domains that are defined at both, and a case with fewer than two is left out.

    Args:
        scores: Noisy copies of a model against the model itself, over `noise`, `domain` and
            `layer`. Every other dim counts as repeats.
        noise: The dim of the noise levels, in increasing order.
        domain: The dim of the domains.

    Returns:
        `share`, its binomial `standard_error` and `count`, over `noise` and `layer`. Each
        comparison has the label of its lower level, so the highest level has no entry.

    >>> values = [[[0.9], [0.8]], [[0.5], [0.4]], [[0.5], [0.3]]]
    >>> scores = xarray.DataArray(values, {"noise": [1, 2, 3]}, ("noise", "domain", "layer"))
    >>> print(consistency(scores).share.values.ravel())
    [1. 0.]
    """
    scores = require_dims(scores, "scores", noise, domain, "layer")
    for dim in (noise, domain):
        if scores.sizes[dim] < 2:
            raise ValueError(f"scores needs at least 2 entries along {dim!r}, but has fewer.")
    if scores[noise].dtype.kind in "iuf" and not scores.get_index(noise).is_monotonic_increasing:
        raise ValueError(
            f"the noise levels {labels(scores, noise)} must increase. Use scores.sortby({noise!r})."
        )
    less, more = (a.isel({noise: slice(-1)}) for a in (scores, scores.shift({noise: -1})))
    both = less.notnull() & more.notnull()
    (upper, upper_error), (lower, lower_error) = (
        mean_and_error(a.where(both), [domain]) for a in (less, more)
    )
    margin = upper - lower - _STANDARD_ERRORS * (upper_error + lower_error)
    repeats = [dim for dim in margin.dims if dim not in (noise, "layer")]
    return _share(margin, repeats).transpose(noise, "layer")


def transfer(
    scores: xarray.DataArray, similarity: xarray.DataArray | Mapping, *, domain: Hashable = "domain"
) -> xarray.Dataset:
    """The rank correlation of the scores with the similarity of their domains (section 4.3).

    Each layer and repeat gives one correlation across domains, unless fewer than three of them
    are defined or one side is constant. Ties get their average rank, and Kendall's is τ-b. The
    paper does not say what its standard errors run over. These run over all the correlations, as
    if they were independent, which layers of one model are not: read them as lower bounds.

    Args:
        scores: Each fine-tuned model against the pretrained one, over `domain` and `layer`. Every
            other dim counts as repeats.
        similarity: Of each domain to the source: an array over `domain`, or a mapping from each
            domain to a number or to what `domain_similarity` returned.
        domain: The dim of the domains.

    Returns:
        The means `spearman` and `kendall`, `spearman_standard_error`, `kendall_standard_error`
        and `count`.

    >>> domains = {"domain": ["en", "es", "ru"]}
    >>> scores = xarray.DataArray([[0.9, 0.6, 0.2], [0.7, 0.8, 0.1]], domains, ("layer", "domain"))
    >>> print(transfer(scores, {"en": 0.69, "es": 0.2, "ru": 0.01}).spearman.item())
    0.75
    """
    scores = require_dims(scores, "scores", domain, "layer")
    if isinstance(similarity, xarray.Dataset):
        similarity = similarity["cross_entropy"]
    elif isinstance(similarity, Mapping):
        values = [float(getattr(value, "cross_entropy", value)) for value in similarity.values()]
        similarity = xarray.DataArray(values, {domain: np.fromiter(similarity, object)}, [domain])
    similarity = require_dims(similarity, "similarity", domain)
    similarity = select(similarity, "similarity", domain, labels(scores, domain))
    return _rank_correlations(scores, similarity, domain, kept=())


def out_of_distribution(
    scores: xarray.DataArray,
    accuracy: xarray.DataArray,
    *,
    model: Hashable = "model",
    reference: Hashable = None,
) -> xarray.Dataset:
    """The rank correlation of 1 - score with the accuracy gap to the best model (section 4.4).

    The gap is absolute, as in the paper. The paper leaves two things open. Here one reference
    serves every test set: the model with the highest mean accuracy over all of them. And it is
    left out of the correlation, as its point (0, 0) would favour any measure. Correlations and
    standard errors are as for `transfer`.

    Args:
        scores: Each model against the reference, over `model` (or `x_model`) and `layer`. Or all
            pairs, over `x_model`, `y_model` and `layer`. Other dims count as repeats, unless
            `accuracy` has them too.
        accuracy: Over `model`, and any further dims, such as corruption and level.
        model: The dim of the models.
        reference: The name of another model to measure from than the most accurate.

    Returns:
        What `transfer` does, over the further dims of `accuracy`. The attribute `reference` names
        the model.

    >>> models = {"model": ["a", "b", "c", "d"]}
    >>> scores = xarray.DataArray([[1.0, 0.9, 0.5, 0.7]], models, ("layer", "model"))
    >>> result = out_of_distribution(scores, xarray.DataArray([0.8, 0.7, 0.6, 0.5], models))
    >>> print(result.reference, result.spearman.item())
    a 0.5
    """
    accuracy = require_dims(accuracy, "accuracy", model)
    scores = require_dims(scores, "scores", "layer")
    kept = tuple(dim for dim in accuracy.dims if dim != model)
    if reference is None:
        if not accuracy.count():
            raise ValueError("accuracy is all NaN, so no model is the best.")
        overall = mean_and_error(accuracy, list(kept))[0]
        reference = labels(accuracy, model)[np.nanargmax(overall.values)]
    best = select(accuracy, "accuracy", model, [reference]).squeeze(model, drop=True)
    if "y_model" in scores.dims and model != "y_model":
        scores = select(scores, "scores", "y_model", [reference]).squeeze("y_model", drop=True)
    if "x_model" in scores.dims and model not in scores.dims:
        scores = scores.rename(x_model=model)
    scores = require_dims(scores, "scores", model)

    others = [name for name in labels(scores, model) if name != reference]
    gap = abs(select(accuracy, "accuracy", model, others) - best).round(_GAP_DECIMALS)
    result = _rank_correlations(1 - select(scores, "scores", model, others), gap, model, kept)
    return result.assign_attrs(reference=reference)


def _share(margin: xarray.DataArray, dims: list[Hashable]) -> xarray.Dataset:
    """The share of the margins that are positive, among those that are not NaN."""
    count = margin.count(dims)
    share = (margin > 0).sum(dims) / count.where(count > 0)
    error = (share * (1 - share) / count) ** 0.5
    return xarray.Dataset({"share": share, "standard_error": error, "count": count})


def _rank_correlations(
    a: xarray.DataArray, b: xarray.DataArray, across: Hashable, kept: tuple[Hashable, ...]
) -> xarray.Dataset:
    """Correlate along one dim, and average over all others but the `kept` ones."""
    if a.sizes[across] < _MIN_RANKED:
        raise ValueError(
            f"a rank correlation needs at least {_MIN_RANKED} entries along {across!r}, "
            f"but has only {labels(a, across)}."
        )
    correlations = xarray.apply_ufunc(
        _spearman_and_kendall,
        a,
        b,
        input_core_dims=[[across], [across]],
        output_core_dims=[[], []],
        vectorize=True,
        keep_attrs=False,
    )
    averaged = [dim for dim in correlations[0].dims if dim not in kept]
    result = xarray.Dataset()
    for name, values in zip(("spearman", "kendall"), correlations, strict=True):
        result[name], result[f"{name}_standard_error"] = mean_and_error(values, averaged)
    return result.assign(count=correlations[0].count(averaged)).transpose(*kept)


def _spearman_and_kendall(
    a: Float[np.ndarray, " m"], b: Float[np.ndarray, " m"]
) -> tuple[float, float]:
    defined = np.isfinite(a) & np.isfinite(b)
    a, b = a[defined], b[defined]
    if len(a) < _MIN_RANKED or np.ptp(a) == 0 or np.ptp(b) == 0:
        return np.nan, np.nan
    return scipy.stats.spearmanr(a, b).statistic, scipy.stats.kendalltau(a, b).statistic
