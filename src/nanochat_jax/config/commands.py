"""The settings of serve, compare, fit and report, and import and export.

They stand apart from those commands' code, so that parsing their flags imports no JAX or NumPy.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nanochat_jax.config.numerals import number
from nanochat_jax.errors import require, require_at_least

KEY_VARIABLE = "NANOCHAT_API_KEY"
ExportFormat = Literal["gguf", "nanochat", "safetensors", "transformers"]
ExportQuantize = Literal["q8_0", "int8"]
LawName = Literal["loss", "hyperparameters", "mixture", "repeats", "task"]
LAW_FLAGS = {
    "hyperparameters": ("lr", "batch_tokens"),
    "mixture": ("candidates",),
    "repeats": ("unique_tokens", "hold"),
    "task": ("error", "accuracy", "at_loss"),
}
FEWEST_DRAWS = 20  # of a bootstrap, for an interval
FEWEST_SEEDS = 3
MOST_SEEDS = 30  # of a comparison. Its intervals are made for no more looks than that


@dataclass(frozen=True)
class CompareOptions:
    """How to compare an idea with the baseline."""

    by: Literal["flops", "time"] = "flops"
    """What both sides get the same of: FLOPs, or the measured time of their training steps."""
    seeds: int = 12
    """The budget: the most pairs of runs. It stops sooner once the answer is clear."""
    tune: bool = True
    """Search each side's learning rate first, in the same way."""
    speedup: bool = True
    """Also run the baseline at half and twice the compute, to turn the gain into a speed-up."""
    larger: str | None = None
    """Repeat the trial in this shape, such as 6x192, on the same number of tokens."""
    longer: float | None = None
    """Repeat the trial on this many times the tokens."""
    confirm: bool = False
    """The closing confirmation: judge by new seeds, on the sealed half of the held-out text."""
    name: str | None = None
    """What the ledger calls the idea. None: its file and its changes."""
    workers: int | None = None
    """How many runs to train at once, as in sweep."""

    def __post_init__(self) -> None:
        require(
            FEWEST_SEEDS <= self.seeds <= MOST_SEEDS,
            f"--seeds must be from {FEWEST_SEEDS} to {MOST_SEEDS}.",
        )
        require(self.longer is None or 1 < self.longer < math.inf, "--longer must be above 1.")


@dataclass(frozen=True)
class ServerConfig:
    """Where the server listens, who may call it, and how much they may ask."""

    host: str = "127.0.0.1"
    """The address to listen on. The default takes connections from this machine only."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    api_key: str | None = field(default=None, repr=False)
    """What clients must send as `Authorization: Bearer KEY`.
    None: $NANOCHAT_API_KEY if it is set, which other users can't read as they can a flag."""
    allow_origin: tuple[str, ...] = ()
    """Sites whose pages may call the server (CORS), such as https://example.org, or * for all."""
    max_body_bytes: int = 2**20
    """The most bytes in a request's body. A larger one gets the status 413."""
    max_tokens: int = 65_536
    """The most new tokens that a request may ask for, over all its choices. More gets a 400."""
    max_queue: int = 256
    """How many choices (replies) may wait for a free row. Beyond them, a request gets a 429."""
    stall_seconds: float = 10.0
    """A client that reads none of its stream for this many seconds loses its request."""
    drain_seconds: float = 25.0
    """After SIGTERM, the seconds that open requests get to finish."""

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, f"--port must be from 0 to 65535, not {self.port}.")
        require_at_least(1, "", self, "max_body_bytes", "max_tokens")
        require_at_least(0, "", self, "max_queue", "drain_seconds")
        require_at_least(0.1, "", self, "stall_seconds")
        require(
            self.api_key is None or bool(re.fullmatch(r"[!-~]+", self.api_key)),
            f"The API key, from --api-key or {KEY_VARIABLE}, must be printable ASCII without "
            "spaces, and not empty.",
        )
        for origin in self.allow_origin:
            require(
                bool(re.fullmatch(r"\*|[a-z][a-z+-]*://[^/\sA-Z]+", origin)),
                f"--allow-origin {origin}: give a scheme and a host in lower case, and no path, "
                "as in https://example.org.",
            )


@dataclass(frozen=True)
class FitOptions:
    params: str | None = None
    """The column of N. None: params. A sweep also has params_all and params_layers."""
    tokens: str | None = None
    """The column of D. None: tokens, or without that, FLOPs / 6N."""
    flops: str | None = None
    """The column of training FLOPs. None: flops, or without that, 6ND."""
    loss: str = "loss"
    """The column of the loss."""
    other_counts: tuple[str, ...] = ()
    """Columns that count N in other ways. The exponent is shown for each."""
    run: str | None = None
    """A column that names the run, where the rows are points along training curves."""
    where: tuple[str, ...] = ()
    """Keep the rows that meet all of these, such as 'experiment=tuned' 'loss<3.4'."""
    status: str | None = None
    """The column that says whether a run finished. none: fit every row.
    None: those that trackers write, such as State, Status or sys/failed."""
    finished: tuple[str, ...] = ()
    """The statuses of the runs to fit, in place of the usual ones, such as finished or done."""
    drop_highest: int = 0
    """Leave out this many runs with the highest loss."""
    budgets: tuple[float, ...] = ()
    """The FLOPs of the IsoFLOP curves, for runs that are only within 15% of them."""
    baseline: str | None = None
    """The variant to compare the others with, and to fit laws to. None: the first."""
    tied: bool = False
    """Fit one exponent for both N and D."""
    minima: Literal["akima", "parabola"] = "akima"
    """The curve through each budget's points, in log-log."""
    predict: tuple[float, float] | None = None
    """N and D to predict the loss for."""
    optimal: float | None = None
    """A budget in FLOPs to find the best N and D for. None: 3 times the largest."""
    bootstrap: int = 1000
    """The bootstrap's draws behind each interval. 0: no intervals."""
    available: float | None = None
    """The unique tokens that there are. The forecast of --optimal then stays within one epoch.
    With --law repeats it may take more, and None is the most that any run had."""
    least_squares: bool = False
    """Fit L(N, D) by least squares on the loss, in place of the Huber loss on its log."""
    law: LawName | None = None
    """What to fit. loss: against N and D. hyperparameters: the best learning rate and batch size.
    mixture: the loss against the columns w_NAME. repeats: what another epoch is worth.
    task: a task's error against the loss. None: what a sweep was made for, or else loss."""
    lr: str = "lr"
    """For hyperparameters: the column of the learning rate."""
    batch_tokens: str = "batch_tokens"
    """For hyperparameters: the column of the batch size."""
    candidates: Path | None = None
    """For mixture: a table of other mixtures, whose losses to predict."""
    unique_tokens: str = "unique_tokens"
    """For repeats: the column of the tokens in one epoch."""
    hold: tuple[str, ...] = ()
    """For repeats: coefficients to keep fixed, such as alpha=0.35 E=1.87."""
    error: str = "error"
    """For task: the column of the share of wrong answers."""
    accuracy: str | None = None
    """For task: the column of the share of right answers, in place of --error."""
    at_loss: float | None = None
    """For task: give the error at this loss. None: at the loss that is forecast."""

    @property
    def held(self) -> dict[str, float]:
        """The coefficients of --hold, by name."""
        held = {}
        for text in self.hold:
            name, _, value = text.partition("=")
            with suppress(ValueError):
                held[name] = number(value)
            require(
                0 < held.get(name, 0) < math.inf,
                f"--hold {text}: give a name and a value above 0, as in alpha=0.35.",
            )
        return held

    def __post_init__(self) -> None:
        amounts = {
            "predict": self.predict or (),
            "optimal": () if self.optimal is None else (self.optimal,),
            "budgets": self.budgets or (),
            "available": () if self.available is None else (self.available,),
            "at-loss": () if self.at_loss is None else (self.at_loss,),
        }
        for flag, values in amounts.items():
            is_positive = all(0 < value < math.inf for value in values)
            require(is_positive, f"--{flag} takes numbers above 0.")
        for law, names in LAW_FLAGS.items():
            for name in names:
                is_given = getattr(self, name) != getattr(FitOptions, name)
                flag = name.replace("_", "-")
                require(self.law == law or not is_given, f"--{flag} is for --law {law}. Add that.")
        require(self.drop_highest >= 0, "--drop-highest must be 0 or more.")
        require(
            self.bootstrap == 0 or FEWEST_DRAWS <= self.bootstrap <= 100_000,
            f"--bootstrap must be 0, or from {FEWEST_DRAWS} to 100,000.",
        )


@dataclass(frozen=True)
class ImportOptions:
    stage: Literal["base", "mid", "sft", "rl"] | None = None
    """Which of upstream's checkpoints to take, or what a lone model is. None: the latest stage."""
    tag: str | None = None
    """Upstream's name of the model, such as d20. None: the deepest."""
    step: int | None = None
    """None: the last that was saved."""
    tokenizer: str | None = None
    """For a model that comes without one: a tokenizer.pkl, a run, prepared data, or bytes."""
    logit_cap: float | None = None
    """For upstream's checkpoints of 16 January to 9 March 2026: 15, or 20 from 2 March on."""
    window_pattern: str | None = None
    """For upstream's checkpoints of 2026 that don't record it: its base model's, usually SSSL."""
    architecture: Path | None = None
    """Another name for --experiment."""
    experiment: Path | None = None
    """The Python file of exported safetensors that have a model of their own. Its code is run."""
    context: int | None = None
    """For the Llama family: the run's context. None: the model's own, but at most 8,192."""
