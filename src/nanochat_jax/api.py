"""The Python API, which `nanochat_jax` offers by these names. docs/python.md describes it.

Settings are those of the commands, nested as in their TOML files. JAX is imported when needed.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nanochat_jax.config import Device, Dtype, PretrainConfig, Sampling, SftConfig
from nanochat_jax.config import settings as layers
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.errors import require, suggestion

if TYPE_CHECKING:
    import numpy as np

    from nanochat_jax.inference.generation import Completion
    from nanochat_jax.inference.trained import TrainedModel
    from nanochat_jax.interop.options import ExportFormat

Place = str | os.PathLike[str]


class Model:
    """What `load` returns, for the functions that take a model."""

    def __init__(self, trained: "TrainedModel") -> None:
        self._trained = trained

    @property
    def settings(self) -> dict[str, Any]:
        return dict(vars(self._trained.config))

    @property
    def weights(self) -> dict[str, Any]:
        """JAX arrays by dotted name. Matrices are [inputs, outputs]."""
        return dict(self._trained.params)

    def encode(self, text: str) -> list[int]:
        return self._trained.tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        tokenizer, numbers = self._trained.tokenizer, list(map(int, ids))
        last = tokenizer.vocab_size - 1
        require(all(0 <= n <= last for n in numbers), f"An id must be from 0 to {last:,}.")
        return tokenizer.decode(numbers)


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    finish_reason: str | None
    message: dict[str, Any]  # for the history, with any calls to the calculator
    logprobs: list[dict[str, Any]]  # for each token, if they were asked for

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _Preparing:
    val: str | None = None
    tokenizer: str = "bpe"
    vocab_size: int | None = None
    column: str = "text"
    separator: str = END_OF_TEXT


def prepare(sources: Place | Sequence[Place], out: Place, **options: Any) -> dict[str, Any]:
    """Text into token files. Options: val, tokenizer, vocab_size, column, separator."""
    from nanochat_jax.data.prepare import prepare

    return prepare(_listed(sources), Path(out), **vars(layers.override(_Preparing(), options)))


def train(
    data: Place | Sequence[Place],
    out: Place,
    *,
    stage: Literal["pretrain", "sft", "rl"] = "pretrain",
    init: Place | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains the run `out`, or resumes it, and returns its result. For rl, `data` is the task."""
    from nanochat_jax.training import grpo, pretrain, sft

    stages, sets = ("pretrain", "sft", "rl"), _listed(data)
    require(stage in stages, f"There is no stage {stage!r}. {suggestion(stage, stages)}")
    require(
        (init is None) == (stage == "pretrain"),
        "init goes with stage='sft' or 'rl', which need it.",
    )
    if init is None:
        config = layers.preset(str(preset)) if preset else PretrainConfig()
        return pretrain.pretrain(sets, Path(out), layers.override(config, settings))
    names = ("val", "architecture", "task_data", *["reward"] * (stage == "rl"))
    files: dict[str, Any] = {name: _path(settings.pop(name, None)) for name in names}
    if stage == "sft":
        require(preset is None, "sft has no presets.")
        return sft.sft(Path(init), sets, Path(out), layers.override(SftConfig(), settings), **files)
    require(len(sets) == 1, "rl takes one task.")
    learning = layers.override(layers.rl_preset(preset or "grpo"), settings)
    return grpo.rl(Path(init), sets[0], Path(out), learning, **files)


def load(
    run: Place, *, device: Device = "auto", dtype: Dtype = "auto", architecture: Place | None = None
) -> Model:
    """A run's newest weights. `architecture` is the file of a run that has its own, and is run."""
    from nanochat_jax.inference import trained

    return Model(trained.load(Path(run), device, dtype, _path(architecture)))


def generate(model: Model | Place, prompt: str = "", **sampling: Any) -> Reply:
    """Continues a text. Sampling: temperature, top_k, top_p, max_tokens, stop, seed and more."""
    from nanochat_jax.inference import generation

    return _reply(
        generation.generate(_trained(model), prompt, layers.override(Sampling(), sampling))
    )


def chat(
    model: Model | Place, messages: str | Sequence[Mapping[str, Any]], **sampling: Any
) -> Reply:
    """Answers one message, or a conversation of {"role": …, "content": …}, with the calculator."""
    from nanochat_jax.data.chat_format import chat_prompt
    from nanochat_jax.inference.engine import Engine
    from nanochat_jax.inference.generation import complete
    from nanochat_jax.runtime.console import say

    trained, wanted = _trained(model), layers.override(Sampling(), sampling)
    turns: Any = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    prompt, dropped = chat_prompt(turns, trained.tokenizer, trained.config.context)
    if dropped:
        say(f"The {dropped} oldest messages don't fit the context, and were left out.")
    return _reply(complete(Engine(trained), [prompt], wanted, tools=True)[0])


def score(model: Model | Place, texts: str | Iterable[str]) -> list[dict[str, Any]]:
    """The nats, bytes, tokens and bits_per_byte of each text, after a bos."""
    from nanochat_jax.evals import likelihood

    found = likelihood.score(_trained(model), [texts] if isinstance(texts, str) else texts)
    return [one.figures() for one in found]


def activations(model: Model | Place, prompt: str, *patterns: str) -> "dict[str, np.ndarray]":
    """The model's named values for a text: all, or those that match such as "blocks.*.residual"."""
    from nanochat_jax.debug import inspect as looking

    return looking.activations(_trained(model), prompt, *patterns)


def sweep(
    data: Place | Sequence[Place], out: Place, *, workers: int | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains the points that `out` lacks. With workers=0 they run in this process."""
    from nanochat_jax.scaling import spec, sweep

    described = spec.with_settings(spec.SweepSpec(), settings | {"data": _listed(data)})
    return sweep.sweep(described, Path(out), workers=workers)


def fit(source: Place, **options: Any) -> dict[str, Any]:
    """Scaling laws from a sweep's folder or a CSV. The options are the flags of `nanochat fit`."""
    from nanochat_jax.scaling.fit import analysis
    from nanochat_jax.scaling.fit.options import FitOptions

    return analysis.fit(Path(source), layers.override(FitOptions(), options))


def report(sources: Place | Sequence[Place], out: Place | None = None) -> Path:
    """Draws a sweep, a CSV or some runs, and returns the path of the page."""
    from nanochat_jax.reports.report import report

    return report([Path(source) for source in _listed(sources)], _path(out))


def import_run(source: Place, out: Place, **options: Any) -> dict[str, Any]:
    """A model of nanochat or transformers into a run. The options are the command's flags."""
    from nanochat_jax.interop import importing
    from nanochat_jax.interop.options import ImportOptions

    return importing.import_run(
        os.fspath(source), Path(out), layers.override(ImportOptions(), options)
    )


def export(
    run: Place, out: Place, *, format: "ExportFormat", architecture: Place | None = None
) -> dict[str, Any]:
    """A run's newest weights, for "nanochat", "transformers" or as plain "safetensors"."""
    from nanochat_jax.interop import exporting

    return exporting.export(Path(run), format, Path(out), _path(architecture))


def _trained(model: Model | Place) -> "TrainedModel":
    return (model if isinstance(model, Model) else load(model))._trained


def _reply(done: "Completion") -> Reply:
    return Reply(done.text, done.ids, done.finish_reason, done.message, done.logprobs)


def _listed(places: Place | Sequence[Place]) -> list[str]:
    return [os.fspath(p) for p in ([places] if isinstance(places, str | os.PathLike) else places)]


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)
