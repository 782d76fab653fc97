"""A forecast that was registered with a run before it trained, and how it turned out.

`fit --write-config` puts it in the run's settings. run.json keeps it as it was at the first step.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from nanochat_jax.config import ModelConfig, PretrainConfig

UNITS = {"loss": "validation loss", "bpb": "bits per byte"}
RECIPE_FACTS = (
    "optimizer", "steps", "batch_tokens", "rates", "weight_decay", "warmup_steps", "decay_steps",
    "final_lr", "shape", "clip",
)  # fmt: skip


def made_for(config: PretrainConfig, model: ModelConfig, recipe: dict[str, Any], data: str) -> str:
    """Returns the fingerprints of the data and of the settings, which leave out the seed."""
    # Neither part changes when a later release adds a setting.
    defaults = asdict(ModelConfig())
    changed = {name: value for name, value in asdict(model).items() if value != defaults[name]}
    facts = changed, [recipe[name] for name in RECIPE_FACTS], config.monitor.val_half
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return f"{data}/{digest[:16]}"


def registered(config: PretrainConfig, actual: str, is_branch: bool) -> dict[str, Any] | None:
    """Returns what run.json keeps of the forecast. `actual` is the run's own `made_for`."""
    forecast = asdict(config.forecast)
    if forecast["loss"] is None:
        return None
    data, _, settings = (forecast.pop("made_for") or actual).partition("/")
    actual_data, _, actual_settings = actual.partition("/")
    differs = ["data"] if data != actual_data else []
    if settings != actual_settings or is_branch:
        differs.append("settings")
    return forecast | {"differs": differs}


def warnings(forecast: dict[str, Any] | None) -> list[str]:
    if not (forecast and forecast["differs"]):
        return []
    others = " and other ".join(forecast["differs"])
    return [f"The forecast was made for other {others}, so this run is no test of it."]


def checked(forecast: dict[str, Any] | None, validation: dict[str, Any]) -> dict[str, Any] | None:
    """Adds what was `measured`, the forecast's `miss`, and whether its interval `held`."""
    measured = forecast and validation.get(f"val_{forecast['unit']}")
    if not (forecast and measured):
        return None
    ends = forecast["interval"]
    held = ends[0] <= measured <= ends[1] if ends else None
    return forecast | {"measured": measured, "miss": forecast["loss"] / measured - 1, "held": held}


def describe(forecast: dict[str, Any]) -> str:
    """Says what was forecast, and how that turned out if it has been checked."""
    text = f"Forecast of the {UNITS[forecast['unit']]}: {forecast['loss']:.4f}"
    if ends := forecast["interval"]:
        text += f" [{ends[0]:.4f}, {ends[1]:.4f}]"
    if "measured" not in forecast:
        return f"{text}."
    place = {True: ", inside the interval", False: ", outside the interval", None: ""}
    text += f". Measured: {forecast['measured']:.4f}{place[forecast['held']]}."
    return " ".join([text, f"The forecast missed by {forecast['miss']:+.2%}.", *warnings(forecast)])
