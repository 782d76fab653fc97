"""The warnings of the laws of the loss: what the runs can't support, and where fits disagree."""

from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.bootstrap import interval
from nanochat_jax.scaling.fit.findings import (
    COLLINEAR,
    SAME_LEVEL,
    Analysis,
    correlation,
    count_distinct,
    count_levels,
)
from nanochat_jax.scaling.fit.forecast import DISAGREEMENT
from nanochat_jax.scaling.fit.parametric import (
    EXPONENTS,
    Law,
    count_unknowns,
)
from nanochat_jax.scaling.fit.regression import POINTS_PER_UNKNOWN


def doubts_about(analysis: Analysis) -> list[str]:
    checks = _law_warnings, _frontier_warnings, _flag_warnings, _rival_warnings
    return [warning for check in checks for warning in check(analysis)]


def _law_warnings(analysis: Analysis) -> list[str]:
    """Returns the reasons to doubt the law of the loss, or why there is none."""
    variables = analysis.variables
    distinct = count_distinct(analysis.rows, variables)
    unknowns = count_unknowns(max(1, len(variables)), analysis.options.tied)
    warnings = []
    if analysis.table.synthetic:
        warnings.append(
            "These runs trained on synthetic stories, which say little about real text."
        )
    if not analysis.law:
        if variables or not analysis.ablation:
            warnings.append(
                f"Too few points for a law: it has {unknowns} unknowns, so it needs at least "
                f"{unknowns + 1} different runs, and there are {distinct}."
            )
            if analysis.forecast:
                warnings[-1] += " The forecast takes a form with fewer."
        return warnings
    if distinct < POINTS_PER_UNKNOWN * unknowns:
        warnings.append(
            f"There are few points: {distinct} different runs for {unknowns} unknowns. The "
            "coefficients' intervals assume that the form is right and that the noise is normal."
        )
    if not analysis.held_out:
        warnings.append("Too few points to hold out the largest runs, so the law is unchecked.")
    if reason := _why_unidentified(analysis, analysis.law):
        warnings.append(f"The data can't tell the coefficients apart: {reason}")
    return warnings


def _why_unidentified(analysis: Analysis, law: Law) -> str | None:
    """Returns why other coefficients would fit the runs as well, or None if none would."""
    tied = analysis.options.tied
    if len(analysis.variables) == 2 and abs(correlation(analysis.rows)) > COLLINEAR:
        return "N and D move together. Add runs with other tokens per parameter, or other budgets."
    for name in analysis.variables:
        if count_levels(analysis.rows, name) < 3 and not tied:
            return f"{name} takes only two values. Add a third."
    if law.at_bound():
        return f"an exponent ran to the end of its range, {EXPONENTS[0]} to {EXPONENTS[1]}."

    cure = "Widen the range of the runs"
    if len(law.terms) == 2 and not tied:
        cure += ", or try --tied"
    exponents = [("an exponent", -term.exponent) for term in law.terms]
    for name, samples in [("the floor", law.floor), *exponents]:
        ends = interval(samples)
        if ends and ends[1] < 1e-3:
            return f"{name} ran to 0. {cure}."
        if ends and (ends[1] > 3 * ends[0] or samples[0] < 1e-3):
            return f"{name} could be anything from {ends[0]:.2g} to {ends[1]:.2g}. {cure}."
    return None


def _frontier_warnings(analysis: Analysis) -> list[str]:
    """Returns the reasons to doubt the IsoFLOP curves and the frontiers."""
    profiles = analysis.profiles
    warnings = []
    for profile in profiles:
        if profile.edge:
            warnings.append(
                f"The minimum at {profile.flops:.3g} FLOPs isn't bracketed: the {profile.edge} "
                "size is the best. That budget is left out of the IsoFLOP frontier."
            )
    strays = len(analysis.rows) - sum(len(profile.rows) for profile in profiles)
    if profiles and strays:
        warnings.append(
            f"{strays} of the runs are on no IsoFLOP curve, which takes "
            f"{isoflop.FEWEST_SIZES} sizes at one budget."
        )
    if not (profiles or analysis.is_line):
        budgets = " ".join(f"{budget:.3g}" for budget in isoflop.loose_budgets(analysis.rows))
        if budgets:
            warnings.append(
                f"No IsoFLOP curves were found. If these are some, pass --budgets {budgets}."
            )
    for name, frontier in analysis.frontiers.items():
        if not 0 < frontier.params.exponent[0] < 1:
            warnings.append(f"The {name} exponent is outside 0 to 1, so don't rely on it.")
    if profiles and len(analysis.bracketed) < isoflop.FEWEST_MINIMA:
        warnings.append(
            f"Too few bracketed budgets for a sound IsoFLOP frontier: {len(analysis.bracketed)}. "
            f"A line takes 2, an interval 3, and a law for the best loss {isoflop.FEWEST_MINIMA}."
        )
    return warnings


def _flag_warnings(analysis: Analysis) -> list[str]:
    """Returns what --predict and --optimal ask for that the runs can't give."""
    options = analysis.options
    warnings = []
    if options.predict and analysis.law and len(analysis.variables) == 1:
        fixed = "tokens" if analysis.variables == ("params",) else "params"
        asked = dict(zip(("params", "tokens"), options.predict, strict=True))[fixed]
        actual = getattr(analysis.rows[0], fixed)
        if abs(asked / actual - 1) > SAME_LEVEL:
            warnings.append(
                f"All runs have about {actual:.3g} {fixed}, so the prediction is "
                f"for that and not for {asked:.3g}."
            )
    forecast, is_line = analysis.forecast, analysis.is_line
    if options.optimal and is_line:
        warnings.append("The best N and D for a budget take runs that vary both, and apart.")
        if forecast and not options.predict:
            warnings[-1] += " The forecast is for the run that continues these."
    if forecast and options.available and forecast.target.tokens > 1.001 * options.available:
        warnings.append(
            f"The run takes {forecast.target.tokens / options.available:,.3g} epochs of the "
            "--available tokens, and the forecast is for new data. See --law repeats."
        )
    return warnings


def _rival_warnings(analysis: Analysis) -> list[str]:
    """Names the classic fits whose loss for the run that is forecast lies far from the forecast."""
    if not (forecast := analysis.forecast):
        return []
    target, losses = forecast.target._asdict(), {}
    is_for_budget = not (analysis.options.predict or analysis.options.available)
    if analysis.law and is_for_budget and (frontier := analysis.frontiers.get("parametric")):
        best = frontier.params(target["flops"]), frontier.tokens(target["flops"])
        losses["L(N, D)"] = analysis.law(*best)[0]
    elif analysis.law:
        losses["L(N, D)"] = analysis.law(*(target[name] for name in analysis.variables))[0]
    if analysis.compute_law and is_for_budget:
        losses["the law of compute"] = analysis.compute_law(target["flops"])[0]
    return [
        f"The forms disagree: {name} gives {loss:.4f}, which is {loss / forecast.loss[0] - 1:+.1%} "
        "from the forecast. Go by the forecast."
        for name, loss in losses.items()
        if abs(loss / forecast.loss[0] - 1) > DISAGREEMENT
    ]
