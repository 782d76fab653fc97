"""Puts an analysis into words and tables, for the terminal and the report alike."""

from typing import Any

from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.scaling.fit.cells import Section, cell, with_interval
from nanochat_jax.scaling.fit.findings import Analysis
from nanochat_jax.scaling.fit.result import APPROACHES, as_result

TITLES = {"envelope": "envelope", "isoflop": "IsoFLOP minima", "parametric": "L(N, D)"}
SYMBOLS = {"alpha": "α", "beta": "β", "gamma": "γ"}
TERMS = {"params": "A/N^α", "tokens": "B/D^β"}


def as_text(analysis: Analysis) -> str:
    """Returns what `nanochat fit` prints."""
    paragraphs = [introduction(analysis)]
    for section in sections(analysis):
        lines = [section.title, *aligned(section.table).splitlines()]
        if section.text:
            lines.append(section.text)
        paragraphs.append("\n  ".join(lines))
    if analysis.warnings:
        paragraphs.append("\n".join(f"Warning: {warning}" for warning in analysis.warnings))
    return printable("\n\n".join(paragraphs))


def introduction(analysis: Analysis) -> str:
    count = len(analysis.table.rows)
    runs = "runs" if count > 1 else "run"
    counted = "" if analysis.mixture else f" N is {analysis.table.counted}."
    text = f"{count} {runs}.{counted} Brackets hold 95% intervals."
    if analysis.hyperparameters:
        text += " Laws of the loss take the best run of each size and horizon."
    if analysis.ablation and (analysis.law or analysis.profiles):
        baseline = analysis.ablation["baseline"]
        text += f" Laws are fitted to the {len(analysis.rows)} runs of {baseline}."
    return text


def sections(analysis: Analysis) -> list[Section]:
    """Returns a section for each thing that was fitted."""
    result = as_result(analysis)
    parts = []
    if result["ablation"]:
        parts.append(_ablation(result["ablation"]))
    if result["minima"]:
        parts.append(_minima(result["minima"]))
    if analysis.frontiers:
        parts.append(_frontiers(result["frontiers"]))
        if len(result["conventions"]) > 1:
            approaches = [name for name in APPROACHES if name in analysis.frontiers]
            parts.append(_conventions(result["conventions"], approaches))
    if result["optimal"]:
        parts.append(_optimal(result["optimal"]))
    if analysis.law:
        parts.append(_law(result, analysis.variables))
    if result["compute_law"]:
        table = _coefficients(result["compute_law"], ("E", "K", "gamma"))
        parts.append(Section("compute", "Against compute, L = E + K/C^γ", "", table))
    if analysis.hyperparameters:
        parts += analysis.hyperparameters.sections(*analysis.size_and_horizon)
    for law in (analysis.mixture, analysis.repeats):
        parts += law.sections() if law else []
    # In a terminal, the last lines are those that are read.
    if analysis.forecast:
        parts.append(analysis.forecast.section())
    if analysis.task:
        parts += analysis.task.sections()
    return parts


def _ablation(ablation: dict[str, Any]) -> Section:
    table = [["variant", "seeds", "difference", "verdict", "compute multiplier"]]
    for variant in ablation["variants"]:
        seeds = str(len(variant["by_seed"]))
        difference = with_interval(variant["difference"], variant["interval"], "+.4f")
        multiplier = _multiplier(variant["multiplier"])
        table.append([variant["variant"], seeds, difference, variant["verdict"], multiplier])
    text = "Lower is better. Each interval stands alone, so expect 1 in 20 to mislead."
    if any(variant["multiplier"] for variant in ablation["variants"]):
        text += " A multiplier of 1.2 means that the baseline needs 20% more compute to catch up."
    else:
        table = [row[:-1] for row in table]
    level = f"{ablation['baseline_mean']:.4f} {ablation['unit']}"
    return Section("ablation", f"Against {ablation['baseline']}, at {level}", text, table)


def _multiplier(multiplier: dict[str, Any] | None) -> str:
    if not multiplier:
        return "–"
    text = with_interval(multiplier["value"], multiplier["interval"], ".3g")
    return f"{text}, extrapolated" if multiplier["extrapolated"] else text


def _minima(minima: list[dict[str, Any]]) -> Section:
    table = [["FLOPs", "runs", "best N", "best D", "loss", "bracketed"]]
    for minimum in minima:
        flops = f"{minimum['flops']:.3g}"
        bracketed = "yes" if minimum["bracketed"] else "NO"
        table.append([flops, str(minimum["runs"]), *_best_run(minimum), bracketed])
    return Section("minima", "IsoFLOP minima", "", table)


def _frontiers(frontiers: dict[str, Any]) -> Section:
    table = [["approach", "a", "b"]]
    for name, frontier in frontiers.items():
        if frontier:
            table.append([TITLES[name], cell(frontier, "a", ".3f"), cell(frontier, "b", ".3f")])
    return Section("frontier", "The best N grows as C^a, and the best D as C^b", "", table)


def _conventions(conventions: list[dict[str, Any]], approaches: list[str]) -> Section:
    table = [["N is", *(TITLES[name] for name in approaches)]]
    for convention in conventions:
        exponents = [cell(convention["frontiers"][name], "a", ".3f") for name in approaches]
        table.append([convention["counted"], *exponents])
    return Section("conventions", "The exponent a, by how N is counted", "", table)


def _optimal(optimal: dict[str, Any]) -> Section:
    table = [["approach", "N", "D", "loss"]]
    for name in APPROACHES:
        if optimal[name]:
            table.append([TITLES[name], *_best_run(optimal[name])])
    return Section("optimal", f"The best run for {optimal['flops']:.3g} FLOPs", "", table)


def _law(result: dict[str, Any], variables: tuple[str, ...]) -> Section:
    notes = []
    if holdout := result["holdout"]:
        notes.append(
            f"Fitted without the largest runs ({holdout['runs']}, from {holdout['from_flops']:.3g} "
            f"FLOPs), it misses them by {holdout['mean_error']:.2%} on average, "
            f"and {holdout['largest_error']:.2%} at most."
        )
    if prediction := result["prediction"]:
        loss = with_interval(prediction["loss"], prediction["interval"], ".4f")
        notes.append(
            f"At N = {prediction['params']:.4g} and D = {prediction['tokens']:.4g}, L = {loss}."
        )
    formula = " + ".join(["L = E", *(TERMS[name] for name in variables)])
    table = _coefficients(result, ("E", "A", "alpha", "B", "beta"))
    return Section("law", formula, "\n  ".join(notes), table)


def _coefficients(estimates: dict[str, Any], names: tuple[str, ...]) -> list[list[str]]:
    table = [["", "estimate"]]
    for name in names:
        if estimates[name] is not None:
            table.append([SYMBOLS.get(name, name), cell(estimates, name, ".4g")])
    return table


def _best_run(estimates: dict[str, Any]) -> list[str]:
    """Returns the cells for N, D and the loss."""
    return [cell(estimates, "params"), cell(estimates, "tokens"), cell(estimates, "loss", ".4f")]
