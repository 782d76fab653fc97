"""`nanochat speedrun`: upstream's whole recipe, from the download to the scores.

It prepares ClimbMix, pretrains, fine-tunes, and runs RL if asked. Each stage leaves an ordinary
run, which is evaluated before the next stage begins.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanochat_jax.config import RlConfig, RlMonitorConfig, SftConfig, SpeedrunConfig
from nanochat_jax.config.settings import rl_preset
from nanochat_jax.data.prepare import DEFAULT_VOCAB_SIZE, prepare, summary
from nanochat_jax.data.sources import CLIMBMIX_VAL_SHARD
from nanochat_jax.evals.evaluate import EvalOptions, default_tasks, evaluate, expand, plan
from nanochat_jax.files.storage import claim_for_stages, write_versioned
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.runs.loggers import refuse_one_wandb_id
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.tasks.chat_data import open_mixture
from nanochat_jax.training.grpo import rl
from nanochat_jax.training.memory import require_room_for_layers
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.recipe import pretraining_schedule, require_whole_rows
from nanochat_jax.training.sft import sft

FORMAT_VERSION = 1
SUMMARY = "speedrun.json"
MIXTURE = ["nanochat"]
RL_TASK = "gsm8k"
SHARD_TOKENS = 50_000_000  # a low guess for 250M characters, so that no text repeats


def speedrun(
    out: Path,
    config: SpeedrunConfig,
    data: Sequence[str] = (),
    options: EvalOptions | None = None,
    with_rl: bool = False,
) -> dict[str, Any]:
    """Leaves the runs `out`/base, `out`/chat and maybe `out`/rl, and returns each one's figures.

    Every stage resumes, so the same call again goes on from wherever it stopped.
    """
    options = options or EvalOptions()
    refuse_one_wandb_id(config.monitor.log)
    vocab_size = config.model.vocab_size or DEFAULT_VOCAB_SIZE
    devices = select_devices(config.device)
    model = load_experiment(config.model).resolve(vocab_size)
    require_room_for_layers(model, devices)
    recipe = pretraining_schedule(model, config.train)
    require_whole_rows(config.sft.batch_tokens or recipe.batch_tokens, config.model, "sft")
    shards = min(math.ceil(recipe.steps * recipe.batch_tokens / SHARD_TOKENS), CLIMBMIX_VAL_SHARD)
    architecture = Path(config.model.architecture) if config.model.architecture else None
    figures: dict[str, Any] = {}

    def score(name: str, result: dict[str, Any]) -> None:
        say(f"\n== Scoring {out / name}")
        scores = evaluate(out / name, (), options, config.device, config.system.dtype, architecture)
        figures[name] = {"result": result, "eval": scores}
        write_versioned(out / SUMMARY, FORMAT_VERSION, figures)

    with claim_for_stages(out, SUMMARY, FORMAT_VERSION):
        say("== Fetching the tasks, so that none is found missing after hours of training")
        _fetch_tasks(options)

        say("\n== Preparing the text")
        manifest = prepare(data or [f"climbmix:{shards}"], out / "data", vocab_size=vocab_size)
        say(summary(manifest))

        say("\n== Pretraining")
        # The tokenizer's size counts, which on a small text may be less than was asked for.
        base_config = replace(config, model=replace(config.model, vocab_size=0))
        result = pretrain(out / "data", out / "base", base_config)
        score("base", result)

        say("\n== Fine-tuning")
        result = sft(
            out / "base",
            MIXTURE,
            out / "chat",
            _sft_config(config),
            architecture=architecture,
            task_data=options.task_data,
        )
        score("chat", result)

        if with_rl:
            say("\n== Reinforcement learning")
            result = rl(
                out / "chat",
                RL_TASK,
                out / "rl",
                _rl_config(config, options.limit),
                architecture=architecture,
                task_data=options.task_data,
            )
            score("rl", result)
    return figures


def _fetch_tasks(options: EvalOptions) -> None:
    """Downloads whatever evaluation and SFT will need."""
    names = default_tasks(True, options) + default_tasks(False, options)  # base, then chat
    plan(expand(names, options), options)
    for task, _ in open_mixture(MIXTURE, options.task_data).values():
        for split in (task.train, task.test):
            if split:
                split()


def _sft_config(config: SpeedrunConfig) -> SftConfig:
    return SftConfig(
        train=config.sft,
        monitor=config.monitor,
        seed=config.seed,
        device=config.device,
        system=config.system,
    )


def _rl_config(config: SpeedrunConfig, val_problems: int | None) -> RlConfig:
    monitor = dict(vars(config.monitor))
    del monitor["val_tokens"], monitor["val_half"]  # RL validates on a number of problems
    monitor["val_problems"] = val_problems or RlMonitorConfig.val_problems
    return RlConfig(
        train=config.rl,
        monitor=RlMonitorConfig(**monitor),
        grpo=rl_preset("nanochat").grpo,
        seed=config.seed,
        device=config.device,
        system=config.system,
    )
