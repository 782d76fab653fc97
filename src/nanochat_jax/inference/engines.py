"""An engine on each of a model's devices, for evaluation and RL. They share out the prompts."""

from collections.abc import Sequence
from typing import Any

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, complete
from nanochat_jax.inference.reply import Output
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runtime import hosts


class Engines:
    def __init__(self, model: TrainedModel, config: EngineConfig) -> None:
        self._engines = [Engine(replica, config) for replica in model.replicas]
        self._is_shared = bool(model.copies)

    def warm_up(self) -> None:
        def warm_up(engine: Engine, _: slice) -> list[Any]:
            engine.warm_up()
            return []

        hosts.share_out(self._engines, warm_up, 0, _completion)

    def set_weights(self, model: TrainedModel) -> None:
        for engine, replica in zip(self._engines, model.replicas, strict=True):
            engine.set_weights(replica.params)

    def complete(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        """With the calculator. Every host gets every reply, whichever device wrote it."""

        def take(engine: Engine, share: slice) -> list[Completion]:
            return complete(engine, prompts[share], sampling, tools=True, first=share.start)

        if not self._is_shared:
            return take(self._engines[0], slice(0, None))
        return hosts.share_out(self._engines, take, len(prompts), _completion)


def _completion(fields: dict[str, Any]) -> Completion:
    return Completion([Output(*output) for output in fields["outputs"]])
