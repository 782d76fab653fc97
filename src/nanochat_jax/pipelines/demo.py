"""`nanochat demo`: the whole job, at a size that two CPU cores finish in minutes.

It prepares the text, pretrains, fine-tunes on conversations that it makes from the same text, and
then measures how well the model answers requests that it was never trained on.
"""

import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanochat_jax.config import (
    Device,
    EngineConfig,
    FinetuneConfig,
    ModelConfig,
    MonitorConfig,
    PretrainConfig,
    Sampling,
    SftConfig,
    TrainConfig,
    settings,
)
from nanochat_jax.data import store
from nanochat_jax.data.chat_format import chat_prompt, render
from nanochat_jax.data.messages import Message
from nanochat_jax.data.prepare import prepare, summary
from nanochat_jax.data.sources import choose_text, open_source
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.evals.chat import transcript
from nanochat_jax.files.storage import (
    claim_for_stages,
    read_versioned,
    write_atomically,
    write_versioned,
)
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, complete
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import TrainedModel, load
from nanochat_jax.runs.folder import DESCRIPTION, Run
from nanochat_jax.runtime.console import duration, printable, say
from nanochat_jax.tasks import generated, rewards, skills
from nanochat_jax.tasks.stories import StoryTask, Subject, mention_rates, passages
from nanochat_jax.tasks.task import Problem, exchange
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft

FORMAT_VERSION = 1
REPORT = "demo.json"
DEFAULT_TEXT = "tinystories:valid"
VOCAB_SIZE = 2048
# Two layers learn the most in these few minutes.
MODEL = ModelConfig(depth=2, width=128, heads=2, context=256, window_pattern="L")
BATCH_TOKENS = 2048
STEPS = {"fast": (250, 600), "plain": (400, 900)}  # of pretraining and of SFT, in like times
# The model heeds a request better with attention in both layers, and without copying. So short a
# run fills only a small table.
FAST_CHANGES = {
    "model": {"qk_scale": 1.2},
    "options": {"attention_every": 1, "ngram_channels": 32, "ngram_rows": 16_384, "copy": False},
}
STORY_SHARE = 0.15  # of the conversations
# The model is too small to learn counting or spelling beside these.
SHORT_EXCHANGE_WEIGHTS = {"sentence": 20, "sum": 10, "small talk": 1}
HELD_OUT_SUMS = 200
REQUEST_TOKENS = 26  # room in a row for the request and the control tokens


def demo(
    out: Path,
    data: str | None = None,
    scale: float = 1.0,
    device: Device = "auto",
    fast: bool = True,
) -> dict[str, Any]:
    """Leaves the runs `out`/base and `out`/chat, and returns the transcript and the figures.

    `scale` multiplies the training steps. The same call again resumes. Without `fast`, the model is
    nanochat's own, which every format of `export` can hold.
    """
    require(0 < scale <= 100, f"--scale must be above 0 and at most 100, not {scale}.")
    if data:
        open_source(data)  # refuse before the folder exists
    with claim_for_stages(out, REPORT, FORMAT_VERSION):
        report = _run_stages(out, data, scale, device, fast)
        write_versioned(out / REPORT, FORMAT_VERSION, report)
    return read_versioned(out / REPORT, FORMAT_VERSION)


def _run_stages(
    out: Path, data: str | None, scale: float, device: Device, fast: bool
) -> dict[str, Any]:
    started = time.monotonic()
    if fast and (out / "base" / DESCRIPTION).exists() and not Run.open(out / "base").has_own_model:
        say(f"{out} began with nanochat's own model, and keeps it. Another --out gets `fast`.")
        fast = False
    pretrain_steps, sft_steps = (
        max(1, round(scale * n)) for n in STEPS["fast" if fast else "plain"]
    )

    say("== 1 of 4: preparing the text")
    source = data or choose_text(out / "data", DEFAULT_TEXT)
    manifest = prepare([source], out / "data", vocab_size=VOCAB_SIZE)
    say(summary(manifest))

    say("\n== 2 of 4: pretraining")
    train = TrainConfig(steps=pretrain_steps, batch_tokens=BATCH_TOKENS)
    monitor = MonitorConfig(val_every=200, val_tokens=8192, checkpoint_seconds=60)
    base_config = PretrainConfig(model=MODEL, train=train, monitor=monitor, device=device)
    if fast:
        base_config = settings.override(settings.with_preset(base_config, "fast"), FAST_CHANGES)
    pretrain(out / "data", out / "base", base_config)

    say("\n== 3 of 4: fine-tuning on conversations made from the text")
    prepared = store.PreparedData.open(out / "data")
    texts = passages(prepared.train, prepared.tokenizer, MODEL.context - REQUEST_TOKENS)
    require(bool(texts), f"{data} holds only white space. Give the demo some text.")
    task = StoryTask(texts)
    conversations_file = out / "conversations.jsonl"
    if not conversations_file.exists():
        conversations = _conversations(task, prepared.tokenizer, sft_steps * BATCH_TOKENS)
        label = {"synthetic": True} if prepared.manifest["synthetic"] else {}
        lines = [json.dumps({"messages": messages} | label) + "\n" for messages in conversations]
        write_atomically(conversations_file, "".join(lines))
    chat_config = SftConfig(train=FinetuneConfig(steps=sft_steps), monitor=monitor, device=device)
    sft(out / "base", [conversations_file], out / "chat", chat_config)

    say("\n== 4 of 4: talking to the model")
    model = load(out / "chat", device)
    report = {
        "synthetic": prepared.manifest["synthetic"],
        "names": task.names,
        "things": task.things,
    }
    report |= _try_out(model, task)
    say(f"The demo took {duration(time.monotonic() - started)}.\n")
    return report


def _conversations(task: StoryTask, tokenizer: Tokenizer, tokens: int) -> Iterator[list[Message]]:
    """Yields conversations that each fit the context, until they come to this many tokens.

    Most tokens are stories. Short exchanges teach more per token about heeding a request.
    """
    rng = random.Random(0)
    sums = generated.draw(generated.arithmetic, is_held_out=False)

    def short_exchange() -> list[Message]:
        [kind] = rng.choices(list(SHORT_EXCHANGE_WEIGHTS), list(SHORT_EXCHANGE_WEIGHTS.values()))
        if kind == "sentence":
            return exchange(*task.sentence(rng))
        if kind == "sum":
            _, problem = next(sums)
            return problem.messages
        return skills.small_talk(rng)

    while tokens > 0:
        if rng.random() < STORY_SHARE:
            exchanges = [exchange(*task.story(rng))]
            exchanges.insert(rng.randrange(2), short_exchange())
        else:
            exchanges = [short_exchange() for _ in range(rng.randint(1, 3))]
        # The whole conversation has one BOS token, and not one for each exchange.
        sizes = [len(render(pair, tokenizer).ids) - 1 for pair in exchanges]
        while 1 + sum(sizes) > MODEL.context:
            shortest = sizes.index(min(sizes))
            del exchanges[shortest], sizes[shortest]
        if exchanges:
            tokens -= 1 + sum(sizes)
            yield [message for pair in exchanges for message in pair]


def _try_out(model: TrainedModel, task: StoryTask) -> dict[str, Any]:
    """Asks for held-out stories and sums, and returns the scores and a short transcript."""
    engine = Engine(model, EngineConfig(rows=16))
    context = model.config.context

    def ask(requests: list[str]) -> list[Completion]:
        prompts = []
        for request in requests:
            ids, _ = chat_prompt([{"role": "user", "content": request}], model.tokenizer, context)
            prompts.append(ids)
        return complete(engine, prompts, Sampling(max_tokens=context, seed=0), CALCULATOR)

    subjects = task.held_out()
    random.Random(0).shuffle(subjects)
    stories = [reply.text for reply in ask([subject.request() for subject in subjects])]
    sums = generated.held_out(generated.arithmetic, HELD_OUT_SUMS)
    questions = [problem.prompt[0]["content"] for problem in sums]
    answers = ask(questions)

    shown = ["Hello!", "Who are you?"]
    if not subjects:
        shown.append(Subject().request())
    turns = list(zip(shown, map(transcript, ask(shown)), strict=True))
    turns += zip(questions[:2], map(transcript, answers[:2]), strict=True)
    turns += zip([subject.request() for subject in subjects[:2]], stories[:2], strict=True)
    return {
        "transcript": [{"user": request, "assistant": reply} for request, reply in turns],
        "held_out_requests": len(subjects),
        "asked": mention_rates(subjects, stories),
        # Each story against the next request: how often it would match by luck.
        "by_chance": mention_rates(subjects[1:] + subjects[:1], stories),
        "held_out_sums": len(sums),
        "calculated": sum(map(is_calculated, answers, sums)) / len(sums),
    }


def is_calculated(reply: Completion, problem: Problem) -> bool:
    """Tells whether the calculator gave the answer, and the model passed it on."""
    result = {"type": "python_output", "text": problem.answer}
    return result in reply.parts and rewards.by_last_number(reply.text, problem) == 1


def describe(report: dict[str, Any]) -> str:
    """Returns the demo's transcript and figures as text for the terminal."""
    speaker = "model (trained on synthetic stories)" if report["synthetic"] else "model"
    lines = [
        f"you: {turn['user']}\n{speaker}: {turn['assistant']}\n" for turn in report["transcript"]
    ]
    if report["asked"]:
        rates = ", ".join(
            f"{label} in {report['asked'][key]:.0%} ({report['by_chance'][key]:.0%} by chance)"
            for key, label in (("name", "the name"), ("thing", "the thing"), ("both", "both"))
        )
        lines.append(f"Of {report['held_out_requests']} held-out requests, the story had {rates}.")
    else:
        lines.append(
            "The text has too few recurring names and things to measure requests for them."
        )
    lines.append(
        f"Of {report['held_out_sums']} held-out sums and products, it answered "
        f"{report['calculated']:.0%} rightly by calling the calculator."
    )
    if report["names"]:
        lines.append(f"Names it knows: {', '.join(report['names'])}.")
    if report["things"]:
        lines.append(f"Things it knows: {', '.join(report['things'])}.")
    return printable("\n".join(lines))
