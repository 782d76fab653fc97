"""Our training step and upstream's, each in a live process of its own, behind one interface.

Neither process imports the other's framework, so each one's memory is its own.
"""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import ModelConfig, PretrainConfig
from nanochat_jax.data.packing import Batch

REST_SECONDS = 0.3  # idle threads spin for a while, and would slow the other side
PRODUCT_SIDE = 2048


class Ours:
    def __init__(self, config: PretrainConfig) -> None:
        from nanochat_jax.training.dry_run import DryRun

        self.run = DryRun(config)

    def step(self, batch: Batch, schedule: dict[str, Any]) -> float:
        self.run.step(batch, schedule)
        return float(self.run.metrics["loss"])

    def turn(self, batch: Batch, schedule: dict[str, Any], steps: int) -> float:
        """Returns the seconds of a step, when each is sent ahead, as the trainer sends them.

        Sending a long step to a GPU takes most of its time, so another thread notes the ends.
        """
        from nanochat_jax.training.parallel import shard_batch

        def end_of(loss: Any) -> float:
            assert np.isfinite(loss), "training diverged"
            return time.perf_counter()

        run, rows = self.run, shard_batch(self.run.plan, batch)
        ends = []
        with ThreadPoolExecutor(1) as waiter:
            for step in range(steps + 1):  # the first takes the memory, and is not timed
                run.state, metrics = run.compiled(run.state, rows, schedule, {})
                ends.append(waiter.submit(end_of, metrics["loss"]))
                if step:
                    ends[-2].result()
        return (ends[-1].result() - ends[0].result()) / steps

    def facts(self) -> dict[str, Any]:
        from nanochat_jax.training.memory import peak_bytes

        plan = self.run.plan
        return {
            "dtype": plan.compute.dtype,
            "bytes": peak_bytes(self.run.compiled),
            "seconds_at_peak": plan.mfu(1),
            "setup": f"{plan.sentence()} Compiled in {self.run.compile_seconds:.0f} s.",
        }

    def nats(self, batch: Batch) -> float:
        import jax

        from nanochat_jax.model.loss import token_nats
        from nanochat_jax.model.params import bind

        if not hasattr(self, "_nats"):
            model = self.run.plan.model
            self._nats = jax.jit(lambda params, rows: token_nats(bind(model, params), *rows).sum())
        return float(self._nats(self.run.state.params, batch))

    def product_flops(self) -> float:
        import jax

        square, product = jax.numpy.ones((PRODUCT_SIDE,) * 2), jax.jit(jax.numpy.matmul)
        return _best_rate(lambda: product(square, square).block_until_ready())


class Upstream:
    """The calls of upstream's scripts/base_train.py, without its data loader."""

    def __init__(
        self,
        checkout: Path,
        model: ModelConfig,
        pass_rows: int,
        seed: int = 0,
        device: str = "cpu",
        fp8: bool = False,
        dtype: str | None = None,
    ) -> None:
        sys.path.insert(0, str(checkout))
        sys.stdout = sys.stderr
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or upstream would choose a GPU's dtype
        if dtype:
            os.environ["NANOCHAT_DTYPE"] = dtype
        import torch
        from nanochat import flash_attention
        from nanochat.gpt import GPT, GPTConfig

        self.device, self.attention = device, "FlashAttention-3"
        if device == "cuda":
            torch.set_float32_matmul_precision("high")
        if not flash_attention.USE_FA3:
            self.attention = "SDPA"
            if device == "cuda":
                _use_flex_attention(flash_attention, model)
                self.attention = "SDPA and FlexAttention, for lack of FlashAttention-3"
        torch.manual_seed(seed)
        sizes = model.context, model.vocab_size, model.depth, model.heads, model.kv_heads
        with torch.device("meta"):
            self.plain = GPT(GPTConfig(*sizes, model.width, model.window_pattern))
        self.plain.to_empty(device=device).init_weights()
        if fp8:
            from nanochat.fp8 import convert_to_float8_training

            def suits(layer: Any, _: str) -> bool:
                return all(side >= 128 and side % 16 == 0 for side in layer.weight.shape)

            convert_to_float8_training(self.plain, module_filter_fn=suits)
        self.compiled = torch.compile(self.plain, dynamic=False)
        self.optimizer, self.pass_rows = self.plain.setup_optimizer(), pass_rows

    def step(self, batch: Batch, schedule: dict[str, Any]) -> float:
        import torch

        arrays = (torch.from_numpy(x).to(self.device).long() for x in batch)
        inputs, targets = (x.split(self.pass_rows) for x in arrays)
        for rows in zip(inputs, targets, strict=True):
            loss = self.compiled(*rows)
            (loss / len(inputs)).backward()
        groups = iter(self.optimizer.param_groups)
        for name in ("head", "embedding", "value_tables", "resid_scales", "x0_scales"):
            next(groups)["lr"] = schedule["rates"][name]
        next(groups)["lr"] = schedule["rates"]["smear_backout"]
        for group in groups:
            group["lr"] = schedule["rates"]["matrices"]
            group.update(momentum=schedule["momentum"], weight_decay=schedule["weight_decay"])
        self.optimizer.step()
        self.plain.zero_grad(set_to_none=True)
        return loss.item()

    def turn(self, batch: Batch, schedule: dict[str, Any], steps: int) -> float:
        """Returns the seconds of a step, and leaves a GPU's memory to the other side."""
        import torch

        self.step(batch, schedule)  # it takes the memory, and is not timed
        started = time.perf_counter()
        losses = [self.step(batch, schedule) for _ in range(steps)]
        seconds = (time.perf_counter() - started) / steps
        assert np.isfinite(losses).all(), "training diverged"
        torch.cuda.empty_cache()
        return seconds

    def facts(self) -> dict[str, Any]:
        import torch

        peak = torch.cuda.max_memory_allocated() if self.device == "cuda" else _peak_bytes()
        return {"bytes": peak, "setup": f"{self.pass_rows} rows at a time, {self.attention}."}

    def nats(self, batch: Batch) -> float:
        import torch

        with torch.no_grad():
            rows = (torch.from_numpy(x).long() for x in batch)
            return self.plain(*rows, loss_reduction="sum").item()

    def product_flops(self) -> float:
        import torch

        square = torch.ones(PRODUCT_SIDE, PRODUCT_SIDE)
        return _best_rate(lambda: square @ square)


def _use_flex_attention(flash_attention: Any, model: ModelConfig) -> None:
    """Gives upstream a kernel for its sliding windows. Its own fallback would be far slower."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, window = model.context, model.window(0)
    mask = create_block_mask(
        lambda _, __, q, k: (k <= q) & (q - k <= window), None, None, length, length, "cuda"
    )
    whole_rows = flash_attention.flash_attn_func

    def attend(q: Any, k: Any, v: Any, causal: bool, window_size: tuple[int, int]) -> Any:
        if window_size[0] >= length:
            return whole_rows(q, k, v, causal, window_size)
        assert window_size[0] == window, "the two sides have different windows"
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return flex_attention(*heads_first, block_mask=mask).transpose(1, 2)

    flash_attention.flash_attn.flash_attn_func = attend


class Side:
    """Makes an `Ours` or an `Upstream` in a new process, and calls it there."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._pool.submit(_make, kind, *arguments)  # while the other side is made

    def steps(self, work: list[tuple[Batch, dict[str, Any]]]) -> float:
        """Takes a step for each batch and schedule, and returns their seconds."""
        time.sleep(REST_SECONDS)
        return self._run(_steps, work)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(_call, method, *arguments)

    def peak_bytes(self) -> int:
        return self._run(_peak_bytes)

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, function: Any, *arguments: Any) -> Any:
        self._made.result()
        return self._pool.submit(function, *arguments).result()


_made: list[Any] = []  # in a side's process


def _make(kind: type, *arguments: Any) -> None:
    _made.append(kind(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_made[0], method)(*arguments)


def _steps(work: list[tuple[Batch, dict[str, Any]]]) -> float:
    started = time.perf_counter()
    losses = [_made[0].step(*one) for one in work]
    assert np.isfinite(losses).all(), "training diverged"
    return time.perf_counter() - started


def _peak_bytes() -> int:
    # Linux's ru_maxrss starts from the parent's size.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _best_rate(product: Any) -> float:
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - started)
    return 2 * PRODUCT_SIDE**3 / min(seconds)
