"""The Python API, which `nanochat_jax` offers by these names. docs/python.md describes it.

Settings are those of the commands, nested as in their TOML files. JAX is imported when needed.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nanochat_jax.config import Device, Dtype, PretrainConfig, Quantize, Sampling, SftConfig
from nanochat_jax.config.settings import override, rl_preset, with_preset
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.errors import UserError, require, suggestion

if TYPE_CHECKING:
    import numpy as np

    from nanochat_jax.config.commands import ExportFormat, ExportQuantize
    from nanochat_jax.inference.generation import Completion
    from nanochat_jax.inference.trained import TrainedModel

AnyPath = str | os.PathLike[str]

STAGES = ("pretrain", "sft", "rl")


class Model:
    """A trained model and its tokenizer, as `load` returns them."""

    def __init__(self, trained: "TrainedModel") -> None:
        self._trained = trained

    @property
    def settings(self) -> dict[str, Any]:
        """The architecture's settings, such as depth and width."""
        return dict(vars(self._trained.config))

    @property
    def weights(self) -> dict[str, Any]:
        """The weights, as JAX arrays by dotted name. Matrices are [inputs, outputs]."""
        from nanochat_jax.model.quantization import dequantized

        return {name: dequantized(name, value) for name, value in self._trained.params.items()}

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of a text."""
        return self._trained.tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that token ids spell."""
        tokenizer = self._trained.tokenizer
        tokens = [int(token) for token in ids]
        last = tokenizer.vocab_size - 1
        require(all(0 <= token <= last for token in tokens), f"An id must be from 0 to {last:,}.")
        return tokenizer.decode(tokens)


@dataclass(frozen=True)
class Reply:
    """What `generate` and `chat` return. It prints as its text."""

    text: str
    ids: list[int]
    finish_reason: str | None
    message: dict[str, Any]  # for the history, with any tool calls
    logprobs: list[dict[str, Any]]  # for each token, if they were asked for

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _PrepareOptions:
    """The options of `prepare`, as a config, so that they are checked as other settings are."""

    val: str | None = None
    tokenizer: str = "bpe"
    vocab_size: int | None = None
    column: str = "text"
    separator: str = END_OF_TEXT
    dedup: bool = False
    digits: int = 2


@dataclass(frozen=True)
class _BranchOptions:
    cooldown: int | None = None
    extend: int | None = None


def prepare(sources: AnyPath | Sequence[AnyPath], out: AnyPath, **options: Any) -> dict[str, Any]:
    """Turns text into a tokenizer and token files, and returns their figures.

    The options are val, tokenizer, vocab_size, column, separator, dedup and digits.
    """
    from nanochat_jax.data.prepare import prepare

    checked = override(_PrepareOptions(), options)
    return prepare(_listed(sources), Path(out), **vars(checked))


def train(
    data: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    *,
    stage: Literal["pretrain", "sft", "rl"] = "pretrain",
    init: AnyPath | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains the run `out`, or resumes it, and returns its result. For rl, `data` is the task."""
    from nanochat_jax.training import branching, grpo, pretrain, sft

    sources = _listed(data)
    require(stage in STAGES, f"There is no stage {stage!r}. {suggestion(stage, STAGES)}")
    if stage == "pretrain":
        branch = override(
            _BranchOptions(), {k: settings.pop(k, None) for k in vars(_BranchOptions())}
        )
        defaults = branching.parent_settings(Path(init)) if init else PretrainConfig()
        config = override(with_preset(defaults, preset and str(preset)), settings)
        return pretrain.pretrain(sources, Path(out), config, _path(init), **vars(branch))
    if init is None:
        raise UserError(f"stage={stage!r} needs init, the run to start from.")

    # These name files, and so are no part of a config.
    val = _path(settings.pop("val", None))
    architecture = _path(settings.pop("architecture", None))
    task_data = _path(settings.pop("task_data", None))
    if stage == "sft":
        require(preset is None, "sft has no presets.")
        return sft.sft(
            Path(init),
            sources,
            Path(out),
            override(SftConfig(), settings),
            val=val,
            architecture=architecture,
            task_data=task_data,
        )

    reward = _path(settings.pop("reward", None))
    tools = _path(settings.pop("tools", None))
    require(len(sources) == 1, "rl takes one task.")
    return grpo.rl(
        Path(init),
        sources[0],
        Path(out),
        override(rl_preset(preset or "grpo"), settings),
        val=val,
        reward=reward,
        tools=tools,
        architecture=architecture,
        task_data=task_data,
    )


def load(
    run: AnyPath,
    *,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: AnyPath | None = None,
    experiment: AnyPath | None = None,
    quantize: Quantize | None = None,
) -> Model:
    """Loads a run's newest weights, or with "RUN@STEP" those of a kept checkpoint.

    `experiment`, or `architecture`, is the file of a run with a model of its own. Its code is run.
    """
    from nanochat_jax.inference import trained

    file = _path(experiment or architecture)
    return Model(trained.load(Path(run), device, dtype, file, quantize=quantize))


def generate(model: Model | AnyPath, prompt: str = "", **sampling: Any) -> Reply:
    """Continues a text. It takes temperature, top_k, top_p, max_tokens, stop, seed and more."""
    from nanochat_jax.inference import generation

    completion = generation.generate(_trained(model), prompt, override(Sampling(), sampling))
    return _reply(completion)


def chat(
    model: Model | AnyPath,
    messages: str | Sequence[Mapping[str, Any]],
    *,
    tools: AnyPath | None = None,
    **sampling: Any,
) -> Reply:
    """Answers one message, or a conversation of {"role": …, "content": …}, with the calculator.

    `tools` is a Python file of further functions that the model may call. Its code is run.
    """
    from nanochat_jax.data.chat_format import chat_prompt
    from nanochat_jax.inference.engine import Engine
    from nanochat_jax.inference.generation import complete
    from nanochat_jax.inference.tools import load_tools
    from nanochat_jax.runtime.console import say

    trained = _trained(model)
    config = override(Sampling(), sampling)
    turns: Any = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    toolbox = load_tools(_path(tools))
    prompt, dropped = chat_prompt(turns, trained.tokenizer, trained.config.context, toolbox.listed)
    if dropped:
        say(f"The {dropped} oldest messages don't fit the context, and were left out.")
    [completion] = complete(Engine(trained), [prompt], config, toolbox)
    return _reply(completion)


def score(model: Model | AnyPath, texts: str | Iterable[str]) -> list[dict[str, Any]]:
    """Returns the nats, bytes, tokens and bits_per_byte of each text, read after a BOS token."""
    from nanochat_jax.evals import likelihood

    if isinstance(texts, str):
        texts = [texts]
    return [document.figures() for document in likelihood.score(_trained(model), texts)]


def activations(model: Model | AnyPath, prompt: str, *patterns: str) -> "dict[str, np.ndarray]":
    """Returns a text's activations by name: all, or those matching such as "blocks.*.residual"."""
    from nanochat_jax.debug import inspect

    return inspect.activations(_trained(model), prompt, *patterns)


def sweep(
    data: AnyPath | Sequence[AnyPath], out: AnyPath, *, workers: int | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains the models of a sweep that `out` lacks. With workers=0 they run in this process."""
    from nanochat_jax.scaling import spec, sweep

    sweep_spec = spec.with_settings(spec.SweepSpec(), settings | {"data": _listed(data)})
    return sweep.sweep(sweep_spec, Path(out), workers=workers)


def compare(
    file: AnyPath | None,
    data: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    *,
    changes: Mapping[str, Any] | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Tries an idea against the baseline, and returns its entry in the ledger that `out` holds.

    The settings are the command's own flags, and those of pretraining, which hold for both sides.
    """
    from nanochat_jax.config.commands import CompareOptions
    from nanochat_jax.reports.comparison import write_comparison
    from nanochat_jax.scaling import compare, spec

    own = {key: settings.pop(key) for key in vars(CompareOptions()) if key in settings}
    base = override(with_preset(PretrainConfig(monitor=spec.POINT_MONITOR), preset), settings)
    how = override(CompareOptions(), own)
    entry = compare.compare(
        _path(file), spec.dotted(changes or {}), base, _listed(data), Path(out), how
    )
    write_comparison(Path(out), entry)
    return entry


def fit(
    source: AnyPath,
    *,
    write_config: AnyPath | None = None,
    experiment: AnyPath | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fits scaling laws to a sweep's folder or a CSV. The options are the command's flags."""
    from nanochat_jax.config.commands import FitOptions
    from nanochat_jax.scaling.fit import result

    fit_options = override(FitOptions(), options)
    if write_config is None:
        return result.fit(Path(source), fit_options)

    from nanochat_jax.scaling.register import register

    analysis = register(Path(source), fit_options, Path(write_config), _path(experiment))
    return result.as_result(analysis)


def report(sources: AnyPath | Sequence[AnyPath], out: AnyPath | None = None) -> Path:
    """Draws a sweep, a CSV, some runs or a folder of runs, and returns the path of the page."""
    from nanochat_jax.reports.report import report

    return report([Path(source) for source in _listed(sources)], _path(out))


def import_run(source: AnyPath, out: AnyPath, **options: Any) -> dict[str, Any]:
    """Makes a run of a Llama, Qwen or nanochat model. The options are the command's flags."""
    from nanochat_jax.config.commands import ImportOptions
    from nanochat_jax.interop import importing

    return importing.import_run(os.fspath(source), Path(out), override(ImportOptions(), options))


def export(
    run: AnyPath,
    out: AnyPath,
    *,
    format: "ExportFormat",
    architecture: AnyPath | None = None,
    experiment: AnyPath | None = None,
    quantize: "ExportQuantize | None" = None,
) -> dict[str, Any]:
    """Writes a run's weights as "gguf", for "nanochat" or "transformers", or as "safetensors"."""
    from nanochat_jax.interop import exporting

    file = _path(experiment or architecture)
    return exporting.export(Path(run), format, Path(out), file, quantize)


def _trained(model: Model | AnyPath) -> "TrainedModel":
    """Returns the model behind a `Model`, or loads it from a run's folder."""
    if not isinstance(model, Model):
        model = load(model)
    return model._trained


def _reply(completion: "Completion") -> Reply:
    return Reply(
        text=completion.text,
        ids=completion.ids,
        finish_reason=completion.finish_reason,
        message=completion.message,
        logprobs=completion.logprobs,
    )


def _listed(paths: AnyPath | Sequence[AnyPath]) -> list[str]:
    """Returns one path, or several, as a list of strings."""
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)
