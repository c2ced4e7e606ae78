"""The charts of one measure."""

from collections.abc import Iterator

from rlexp.runs.charts import Series, line_chart
from rlexp.runs.compare.comparison import ArmResult, Comparison, Measure

WIDE = 640
NARROW = 330
X_LABELS = {"steps": "step", "tokens": "tokens sampled in training", "time": "seconds of training"}


def figures(measure: Measure, comparison: Comparison, width: int = WIDE, *, standalone: bool = False) -> dict[str, str]:
    """SVG by kind: `curves` and `difference`, where there is something to draw."""
    base = comparison.baseline.letter
    charts = {
        "curves": (f"{measure.title} (band: range of seeds)", list(_curves(measure))),
        "difference": (f"{measure.title}, minus {base} (band: 95% over tasks)", list(map(_gains, measure.results))),
    }
    label = X_LABELS[comparison.axis]
    drawn = {
        kind: line_chart(
            series, title=title, x_label=label, width=width, height=290 if width == WIDE else 220, standalone=standalone
        )
        for kind, (title, series) in charts.items()
    }
    return {kind: svg for kind, svg in drawn.items() if svg}


def _curves(measure: Measure) -> Iterator[Series]:
    xs = [point[0] for result in measure.results for point in result.curve]
    for result in measure.results:
        curve = result.curve
        if xs and result.final and None in result.ends:  # a fixed model is a level line
            seeds = result.final.seeds
            curve = [(x, result.final.over_tasks.mean, min(seeds), max(seeds)) for x in {min(xs), max(xs)}]
        band = [(x, low, high) for x, _, low, high in curve] if len(result.ends) > 1 else []
        yield Series(result.arm.name, [(x, mean) for x, mean, _, _ in curve], band, result.arm.number)


def _gains(result: ArmResult) -> Series:
    found = {x: gain.over_tasks for x, gain in result.gains.items()}
    band = [(x, one.low, one.high) for x, one in found.items() if one.low is not None and one.high is not None]
    return Series(result.arm.name, [(x, one.mean) for x, one in found.items()], band, result.arm.number)
