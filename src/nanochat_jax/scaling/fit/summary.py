"""An analysis in words and tables, for the terminal and the report alike."""

from typing import Any, NamedTuple

import numpy as np

from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.scaling.fit.analysis import APPROACHES, Analysis, as_result

TITLES = {"envelope": "envelope", "isoflop": "IsoFLOP minima", "parametric": "L(N, D)"}
SYMBOLS = {"alpha": "α", "beta": "β", "gamma": "γ"}
TERMS = {"params": "A/N^α", "tokens": "B/D^β"}


class Section(NamedTuple):
    name: str
    title: str
    text: str
    table: list[list[str]]  # under its first row


def as_text(found: Analysis) -> str:
    parts = [introduction(found)]
    for section in sections(found):
        table = "".join(f"\n  {line}" for line in aligned(section.table).splitlines())
        parts.append(section.title + table + f"\n  {section.text}" * bool(section.text))
    parts += ["\n".join(f"Warning: {warning}" for warning in found.warnings)] * bool(found.warnings)
    return printable("\n\n".join(parts))


def introduction(found: Analysis) -> str:
    runs, counted = len(found.table.rows), next(iter(found.table.meanings.values()))
    text = f"{runs} run{'s' * (runs > 1)}. N is {counted}. Brackets hold 95% intervals."
    if found.ablation and (found.law or found.profiles):
        text += f" Laws are fitted to the {len(found.rows)} runs of {found.ablation['baseline']}."
    return text


def sections(found: Analysis) -> list[Section]:
    result = as_result(found)
    makers = (_ablation, _minima, _frontiers, _conventions, _optimal, _law, _compute_law)
    return [section for make in makers if (section := make(found, result))]


def _ablation(found: Analysis, result: dict[str, Any]) -> Section | None:
    if not (ablation := result["ablation"]):
        return None
    table = [["variant", "seeds", "difference", "verdict", "compute multiplier"]]
    for variant in ablation["variants"]:
        gain = variant["multiplier"]
        multiplier = _with(gain["value"], gain["interval"], ".3g") if gain else "–"
        table.append(
            [
                variant["variant"],
                str(len(variant["by_seed"])),
                _with(variant["difference"], variant["interval"], "+.4f"),
                variant["verdict"],
                multiplier + ", extrapolated" * bool(gain and gain["extrapolated"]),
            ]
        )
    text = "Lower is better. Each interval stands alone, so expect 1 in 20 to mislead."
    if any(variant["multiplier"] for variant in ablation["variants"]):
        text += " A multiplier of 1.2 means that the baseline needs 20% more compute to catch up."
    else:
        table = [row[:-1] for row in table]
    level = f"{ablation['baseline_mean']:.4f} {ablation['unit']}"
    return Section("ablation", f"Against {ablation['baseline']}, at {level}", text, table)


def _minima(found: Analysis, result: dict[str, Any]) -> Section | None:
    table = [["FLOPs", "runs", "best N", "best D", "loss", "bracketed"]]
    for minimum in result["minima"]:
        best = [_cell(minimum, "params"), _cell(minimum, "tokens"), _cell(minimum, "loss", ".4f")]
        bracketed = "yes" if minimum["bracketed"] else "NO"
        table.append([f"{minimum['flops']:.3g}", str(minimum["runs"]), *best, bracketed])
    return Section("minima", "IsoFLOP minima", "", table) if result["minima"] else None


def _frontiers(found: Analysis, result: dict[str, Any]) -> Section | None:
    table = [["approach", "a", "b"]]
    for name, frontier in result["frontiers"].items():
        if frontier:
            table.append([TITLES[name], _cell(frontier, "a", ".3f"), _cell(frontier, "b", ".3f")])
    title = "The best N grows as C^a, and the best D as C^b"
    return Section("frontier", title, "", table) if found.frontiers else None


def _conventions(found: Analysis, result: dict[str, Any]) -> Section | None:
    if len(result["conventions"]) < 2 or not found.frontiers:
        return None
    names = [name for name in APPROACHES if name in found.frontiers]
    table = [["N is", *(TITLES[name] for name in names)]]
    for convention in result["conventions"]:
        exponents = (_cell(convention["frontiers"][name], "a", ".3f") for name in names)
        table.append([convention["counted"], *exponents])
    return Section("conventions", "The exponent a, by how N is counted", "", table)


def _optimal(found: Analysis, result: dict[str, Any]) -> Section | None:
    if not (optimal := result["optimal"]):
        return None
    table = [["approach", "N", "D", "loss"]]
    for name in APPROACHES:
        if best := optimal[name]:
            cells = _cell(best, "params"), _cell(best, "tokens"), _cell(best, "loss", ".4f")
            table.append([TITLES[name], *cells])
    return Section("optimal", f"The best run for {optimal['flops']:.3g} FLOPs", "", table)


def _law(found: Analysis, result: dict[str, Any]) -> Section | None:
    if not found.law:
        return None
    notes = []
    if held := result["holdout"]:
        notes.append(
            f"Fitted without the largest runs ({held['runs']}, from {held['from_flops']:.3g} "
            f"FLOPs), it misses them by {held['mean_error']:.2%} on average, "
            f"and {held['largest_error']:.2%} at most."
        )
    if asked := result["prediction"]:
        loss = _with(asked["loss"], asked["interval"], ".4f")
        notes.append(f"At N = {asked['params']:.4g} and D = {asked['tokens']:.4g}, L = {loss}.")
    formula = " + ".join(["L = E", *(TERMS[name] for name in found.variables)])
    table = _coefficients(result, ("E", "A", "alpha", "B", "beta"))
    return Section("law", formula, "\n  ".join(notes), table)


def _compute_law(found: Analysis, result: dict[str, Any]) -> Section | None:
    if not (law := result["compute_law"]):
        return None
    table = _coefficients(law, ("E", "K", "gamma"))
    return Section("compute", "Against compute, L = E + K/C^γ", "", table)


def _coefficients(values: dict[str, Any], names: tuple[str, ...]) -> list[list[str]]:
    known = [name for name in names if values[name] is not None]
    return [["", "estimate"], *([SYMBOLS.get(n, n), _cell(values, n, ".4g")] for n in known)]


def _cell(values: dict[str, Any] | None, name: str, style: str = "") -> str:
    return _with(values[name], values["intervals"].get(name), style) if values else "–"


def _with(value: float | None, ends: list[float] | None, style: str) -> str:
    if value is None:
        return "–"
    shown = [format(number, style) if style else short(number) for number in (value, *(ends or []))]
    return f"{shown[0]} [{shown[1]}, {shown[2]}]" if ends else shown[0]


def short(count: float) -> str:
    """Three digits, as in 47.2k and 1.3B."""
    count = float(f"{count:.3g}")
    if not 1e3 <= count < 1e15:
        return f"{count:.3g}"
    thousands = int(np.log10(count) // 3)
    return f"{count / 1000**thousands:.3g}{' kMBT'[thousands]}"
