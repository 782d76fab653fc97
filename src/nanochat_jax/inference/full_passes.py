"""The engine's slow way: a full forward pass for every token, with no KV cache.

It is for an experiment whose decoding fails the test in `model/cache_check.py`, as one does that
looks at earlier tokens without declaring it. Past the context, the oldest tokens drop out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from nanochat_jax.config import ModelConfig
from nanochat_jax.inference import sampling
from nanochat_jax.inference.model_runner import ModelRunner, Pass, Shape
from nanochat_jax.inference.scheduler import Piece
from nanochat_jax.inference.weights import Weights
from nanochat_jax.model.kernels import Compute

SHORTEST_PASS = 32  # tokens. Longer ones are padded to a power of two, so that few are compiled


class FullPassRunner(ModelRunner):
    """Its layout leaves each prompt's last token to decoding, so a prefill has nothing to do."""

    def warm_up(self) -> None:
        """Compiles nothing, since there is a program for every length as well."""

    def copy_page(self, source: int, target: int) -> None:
        """There are no pages to copy."""

    def start(self, pieces: list[Piece], length: int) -> Pass:
        if all(end < len(request.ids) for request, _, end in pieces):
            return Pass(self._shape(pieces, length), {}, jnp.zeros(0, jnp.int32), None)
        return super().start(pieces, length)

    def _forward(
        self, pieces: list[Piece], shape: Shape, _: Pass | None
    ) -> tuple[sampling.Tokens, sampling.Batch]:
        config = self._model.config
        longest = max(SHORTEST_PASS, *(piece.end for piece in pieces))
        length = min(1 << (longest - 1).bit_length(), config.context)
        ids = np.zeros((shape.rows, length), np.int32)
        ends = np.ones(shape.rows, np.int32)
        settings = np.zeros((shape.rows, sampling.SETTINGS), np.int32)
        for row, (request, _start, end) in enumerate(pieces):
            seen = request.ids[:end][-length:]
            ids[row, : len(seen)], ends[row], settings[row] = seen, end, request.settings
        return _full_pass(config, self._model.compute, self._weights, ids, ends, settings)


@jax.jit(static_argnums=(0, 1))
def _full_pass(
    config: ModelConfig,
    compute: Compute,
    weights: Weights,
    ids: Int[Array, "rows length"],
    ends: Int[Array, "rows"],
    settings: Int[Array, "rows settings"],
) -> tuple[sampling.Tokens, sampling.Batch]:
    rows, length = ids.shape
    model = weights.bound(config, compute)
    logits = model.logits(model(ids)[0])[jnp.arange(rows), jnp.minimum(ends, length) - 1]
    batch = sampling.Batch(logits, settings, ends)
    return sampling.from_shortlist(batch, compute.platform), batch
