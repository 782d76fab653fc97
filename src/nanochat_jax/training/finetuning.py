"""What SFT, RL and a branch take from the run that they start from, which --init names.

`merge` ends a LoRA fine-tuning: it adds the adapter into the weights.
"""

import functools
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax

from nanochat_jax.config import BUILT_IN, JobConfig, LoraConfig, ModelConfig, OptionValues
from nanochat_jax.errors import require
from nanochat_jax.files.storage import TOKENIZER_NAME
from nanochat_jax.inference.trained import restore_frozen, restore_weights
from nanochat_jax.model.experiments import (
    defined_names,
    load_experiment,
    load_file,
    load_run_experiment,
    options_of,
)
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.lora import init_adapter
from nanochat_jax.model.params import Params, param_shapes
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import ARCHITECTURE, FROZEN, METRICS, Run, start_run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement
from nanochat_jax.training.plan import DevicePlan, TrainState
from nanochat_jax.training.recipe import IMPORTED
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.teachers import identity
from nanochat_jax.training.trainer import restore_state


@dataclass(frozen=True)
class InitCheckpoint:
    """The checkpoint that a run starts from, and the model that goes on from it."""

    run: Run
    step: int
    model: ModelConfig  # the new run's. It has the same weights, and may name another experiment
    keeps_optimizer: bool  # whether the same optimizer goes on
    notes: list[str]

    @classmethod
    def open(
        cls,
        path: Path,
        file: Path | None,
        options: Mapping[str, Any],
        model: ModelConfig | None = None,
    ) -> Self:
        """`file` is the new run's experiment. `model` has any other changed settings."""
        run = Run.open(path)
        step, stored = checkpoints.latest_step(run), run.model
        if not file and stored.architecture in BUILT_IN:
            file = Path(stored.architecture)
        defined = set(run.description.get("defines", ["model"] if stored.architecture else []))
        model = load_file(replace(model or stored, architecture=str(file) if file else None))
        is_same_file = model.architecture == stored.architecture
        known = vars(options_of(replace(model, options=OptionValues())))
        inherited = {name: value for name, value in stored.options.items() if name in known}
        model = load_experiment(replace(model, options=OptionValues({**inherited, **options})))
        model = model.resolve(stored.vocab_size)
        defines = set(defined_names(model))
        if "model" in defined - defines:
            load_run_experiment(run, None)  # which says how to name its file

        notes = []
        if stored.architecture and not is_same_file:
            parts = ", ".join(sorted(defined))
            instead = f"{file} takes its place" if file else "this run goes without it"
            notes.append(f"{run.folder} had another experiment ({parts}), and {instead}.")
        if model != stored:
            _require_same_weights(run, step, model)
        keeps_optimizer = is_same_file or "optimizer" not in defined | defines
        return cls(run, step, model, keeps_optimizer, notes)

    @property
    def pretraining(self) -> Schedule:
        """Pretraining's schedule. Each later stage derives its own from it, and hands it on."""
        description = self.run.description
        return Schedule(**description.get("pretraining", description["recipe"]))

    @property
    def warnings(self) -> list[str]:
        if self.step >= self.run.steps or self.run.step is not None:
            return self.notes
        unfinished = f"The first run is unfinished: using step {self.step:,} of {self.run.steps:,}."
        return [*self.notes, unfinished]

    @property
    def parent(self) -> dict[str, Any]:
        """What the new run records of this one. The counts include all of its ancestors'."""
        stored = self.run.description
        before = stored.get("parent") or {"tokens": 0, "flops": 0}
        is_unknown = "imported" in stored and stored["recipe"]["rule"] == IMPORTED
        tokens = 0 if is_unknown else self.step * stored["recipe"]["batch_tokens"]
        passes = stored.get("grpo", {}).get("updates", 1)
        cost = stored.get("flops_per_token") or flops_per_token(self.model, with_own_loss=False)
        return {
            "run": str(self.run.folder),
            "step": self.step,
            "tokens": before["tokens"] + tokens,
            "flops": before["flops"] + passes * tokens * cost,
        }

    def settings(self, lora: LoraConfig) -> dict[str, Any]:
        """Identifies this checkpoint and the adapter, so that a resumed run can't get others."""
        adapter = {"rank": lora.rank, "alpha": lora.scale * lora.rank} if lora.rank else None
        return {"init": identity(self.run, self.step), "lora": adapter}

    def weights(self, placement: Placement) -> Params:
        """They are read in the shapes of the new model, since the old one's code may not be run."""
        description = self.run.description | {"model": asdict(self.model)}
        return restore_weights(replace(self.run, description=description), self.step, placement)

    def frozen_weights(self, new_run: Run, placement: Placement) -> Params:
        """The weights that a LoRA run adapts. It stores its own copy, so that it stands alone."""
        if not new_run.lora.rank:
            return {}
        path = checkpoints.location(new_run, FROZEN)
        if not hosts.on_first(lambda: checkpoints.is_whole(path)):
            if self.run.lora.rank or self.run.bucket or new_run.bucket:
                checkpoints.write(path, self.weights(placement))
            else:
                checkpoints.link(checkpoints.item_path(self.run, self.step, "params"), path)
        return restore_frozen(new_run, placement)

    def initial_state(self, new_run: Run, plan: DevicePlan) -> TrainState:
        """A new adapter for LoRA, and otherwise these weights.

        SFT and a branch also carry the optimizer's state over where it can, as upstream does.
        """
        if new_run.lora.rank:
            make_adapter = functools.partial(init_adapter, new_run.model, new_run.lora.rank)
            return plan.new_state(make_adapter, jax.random.key(new_run.description["seed"]))
        optimizer_state = checkpoints.item_path(self.run, self.step, "optimizer")
        involves_rl = "rl" in (self.run.description["stage"], new_run.description["stage"])
        if not involves_rl and not self.run.lora.rank and optimizer_state.exists():
            damaged = checkpoints.damaged_file(optimizer_state)
            require(
                not (damaged and Schedule.of(new_run).steps_before),
                f"{damaged} is damaged. Restore it from a copy, or branch from another step.",
            )
            wanted = plan.state_shapes.optimizer
            if damaged:
                say(f"Warning: {damaged} is damaged, so the optimizer starts afresh.")
            elif self.keeps_optimizer and not checkpoints.misfit(optimizer_state, wanted):
                return restore_state(self.run, self.step, plan.state_layout)
            else:
                say(f"Note: {self.run.folder} had another optimizer, so this one starts afresh.")
        return plan.new_state(lambda weights: weights, self.weights(plan.placement))


def experiment_file(config: JobConfig, architecture: Path | None) -> Path | None:
    """Returns the file that --experiment or its other name, --architecture, gives."""
    require(
        not (config.experiment and architecture), "Give --experiment or --architecture, not both."
    )
    return Path(config.experiment) if config.experiment else architecture


def _require_same_weights(run: Run, step: int, model: ModelConfig) -> None:
    path = checkpoints.item_path(run, step, "params")
    if run.lora.rank:
        path = checkpoints.location(run, FROZEN)
    misfit = checkpoints.misfit(path, param_shapes(model))
    require(
        not misfit,
        f"The weights of {run.folder} don't fit this model: {misfit}. Keep the settings and the "
        "options that decide their shapes.",
    )


def merge(folder: Path, out: Path, architecture: Path | None = None) -> None:
    """Writes the LoRA run in `folder` as an ordinary run, with the adapter added in."""
    run = Run.open(folder)
    require(run.lora.rank > 0, f"{folder} has no adapter, so there is nothing to merge.")
    load_run_experiment(run, architecture)
    step = checkpoints.latest_step(run)
    if run.step is None:
        require(
            bool(run.result()), f"{folder} is unfinished. Run its training command again first."
        )
        require(step == run.steps, f"{folder} has lost its last checkpoint. Train it again.")
    # An earlier step has none of the closing figures, and makes a run that ends there.
    unknown = dict.fromkeys(("tokens", "flops", "val_loss", "val_bpb"))
    result = run.result_at(step) or unknown | {"steps": step, "warnings": []}
    weights = restore_weights(run, step, Placement.over(select_devices("cpu", 1)))
    changes = {"lora": None, "bucket": None, "merged": run.description["lora"]}
    changes["recipe"] = run.description["recipe"] | {"steps": step}
    with start_run(out, run.description | changes, {}) as merged:
        if finished_result(merged):
            return
        for name in (TOKENIZER_NAME, METRICS, ARCHITECTURE):
            if (run.folder / name).exists():
                shutil.copyfile(run.folder / name, out / name)
        merged.keep_metrics(lambda record: record["step"] <= step)
        checkpoints.save(merged, step, {"params": weights}, keep=1)
        merged.finish(result)
