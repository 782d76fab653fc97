"""Upstream's whole recipe: download, tokenizer, pretraining, SFT, and the scores of both."""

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
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.tasks.chat_data import open_mixture
from nanochat_jax.training.grpo import rl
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
    options, vocab_size = options or EvalOptions(), config.model.vocab_size or DEFAULT_VOCAB_SIZE
    select_devices(config.device)
    recipe = pretraining_schedule(load_architecture(config.model).resolve(vocab_size), config.train)
    require_whole_rows(config.sft.batch_tokens or recipe.batch_tokens, config.model, "sft")
    shards = min(math.ceil(recipe.steps * recipe.batch_tokens / SHARD_TOKENS), CLIMBMIX_VAL_SHARD)
    architecture = Path(own) if (own := config.model.architecture) else None
    common: dict[str, Any] = {"seed": config.seed, "device": config.device, "system": config.system}
    files: dict[str, Any] = {"architecture": architecture, "task_data": options.task_data}
    figures: dict[str, Any] = {}

    def score(name: str, result: dict[str, Any]) -> None:
        say(f"\n== Scoring {out / name}")
        found = evaluate(out / name, (), options, config.device, config.system.dtype, architecture)
        figures[name] = {"result": result, "eval": found}
        write_versioned(out / SUMMARY, FORMAT_VERSION, figures)

    with claim_for_stages(out, SUMMARY, FORMAT_VERSION):
        say("== Fetching the tasks, so that none is found missing after hours of training")
        plan(expand(default_tasks(True, options) + default_tasks(False, options), options), options)
        for task, _ in open_mixture(MIXTURE, options.task_data).values():
            for split in filter(None, (task.train, task.test)):
                split()

        say("\n== Preparing the text")
        say(summary(prepare(data or [f"climbmix:{shards}"], out / "data", vocab_size=vocab_size)))
        say("\n== Pretraining")
        # The tokenizer's size counts, which on a small text may be less than was asked for.
        sized = replace(config, model=replace(config.model, vocab_size=0))
        score("base", pretrain(out / "data", out / "base", sized))
        say("\n== Fine-tuning")
        tuning = SftConfig(train=config.sft, monitor=config.monitor, **common)
        score("chat", sft(out / "base", MIXTURE, out / "chat", tuning, **files))
        if with_rl:
            say("\n== Reinforcement learning")
            shared = {k: v for k, v in vars(config.monitor).items() if k != "val_tokens"}
            monitor = RlMonitorConfig(
                **shared, val_problems=options.limit or RlMonitorConfig.val_problems
            )
            loss = rl_preset("nanochat").grpo
            learning = RlConfig(train=config.rl, monitor=monitor, grpo=loss, **common)
            score("rl", rl(out / "chat", RL_TASK, out / "rl", learning, **files))
    return figures
