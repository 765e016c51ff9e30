"""Pictures of scores and diagnoses. Each function takes and returns matplotlib axes."""

from jdsim.plot.comparisons import comparison, models
from jdsim.plot.heatmaps import heatmap, side_by_side
from jdsim.plot.lines import depth, residuals

__all__ = ["comparison", "depth", "heatmap", "models", "residuals", "side_by_side"]
