"""The whole job at a size that two CPU cores finish in minutes."""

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
)
from nanochat_jax.data import store
from nanochat_jax.data.chat_format import Message, chat_prompt, render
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
from nanochat_jax.inference.trained import TrainedModel, load
from nanochat_jax.runtime.console import duration, printable, say
from nanochat_jax.tasks import generated, rewards
from nanochat_jax.tasks import stories as skills
from nanochat_jax.tasks.stories import StoryTask, Subject, mention_rates, passages
from nanochat_jax.tasks.task import Problem, exchange
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft

FORMAT_VERSION = 1
REPORT = "demo.json"
DEFAULT_TEXT = "tinystories:valid"
VOCAB_SIZE = 2048
# Two layers learn the most in these few minutes. The tables hold two thirds of the weights.
MODEL = ModelConfig(depth=2, width=128, heads=2, context=256, window_pattern="L")
BATCH_TOKENS = 2048
PRETRAIN_STEPS = 400
SFT_STEPS = 900
STORY_SHARE = 0.4  # of the conversations
HELD_OUT_SUMS = 200
REQUEST_TOKENS = 26  # room in a row for the request and the control tokens


def demo(
    out: Path, data: str | None = None, scale: float = 1.0, device: Device = "auto"
) -> dict[str, Any]:
    """Leaves the runs `out`/base and `out`/chat, and returns the transcript and the figures.

    `scale` multiplies the training steps. The same call again resumes.
    """
    require(0 < scale <= 100, f"--scale must be above 0 and at most 100, not {scale}.")
    if data:
        open_source(data)  # refuse before the folder exists
    with claim_for_stages(out, REPORT, FORMAT_VERSION):
        write_versioned(out / REPORT, FORMAT_VERSION, _run(out, data, scale, device))
    return read_versioned(out / REPORT, FORMAT_VERSION)


def _run(out: Path, data: str | None, scale: float, device: Device) -> dict[str, Any]:
    started = time.monotonic()
    pretrain_steps, sft_steps = (max(1, round(scale * n)) for n in (PRETRAIN_STEPS, SFT_STEPS))

    say("== 1 of 4: preparing the text")
    source = data or choose_text(out / "data", DEFAULT_TEXT)
    say(summary(prepare([source], out / "data", vocab_size=VOCAB_SIZE)))

    say("\n== 2 of 4: pretraining")
    train = TrainConfig(steps=pretrain_steps, batch_tokens=BATCH_TOKENS)
    monitor = MonitorConfig(val_every=200, val_tokens=8192, checkpoint_seconds=60)
    base = PretrainConfig(model=MODEL, train=train, monitor=monitor, device=device)
    pretrain(out / "data", out / "base", base)

    say("\n== 3 of 4: fine-tuning on conversations made from the text")
    prepared = store.PreparedData.open(out / "data")
    texts = passages(prepared.train, prepared.tokenizer, MODEL.context - REQUEST_TOKENS)
    require(bool(texts), f"{data} holds only white space. Give the demo some text.")
    task, conversations = StoryTask(texts), out / "conversations.jsonl"
    if not conversations.exists():
        made = _conversations(task, prepared.tokenizer, sft_steps * BATCH_TOKENS)
        label = {"synthetic": True} if prepared.manifest["synthetic"] else {}
        write_atomically(
            conversations, "".join(json.dumps({"messages": m} | label) + "\n" for m in made)
        )
    chat = SftConfig(train=FinetuneConfig(steps=sft_steps), monitor=monitor, device=device)
    sft(out / "base", [conversations], out / "chat", chat)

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
    """Most tokens are stories. Short exchanges teach more per token about heeding a request."""
    rng, words = random.Random(0), task.things + task.names or ["story"]
    sums = generated.draw(generated.arithmetic, is_held_out=False)

    def short() -> list[Message]:
        kinds = (
            lambda: exchange(*task.sentence(rng)),
            lambda: next(sums)[1].messages,
            lambda: skills.small_talk(rng),
            lambda: skills.spelling(words, rng),
            lambda: skills.counting(rng),
        )
        return rng.choices(kinds, weights=(12, 36, 2, 2, 2))[0]()

    while tokens > 0:
        if rng.random() < STORY_SHARE:
            exchanges = [exchange(*task.story(rng))]
            exchanges.insert(rng.randrange(2), short())
        else:
            exchanges = [short() for _ in range(rng.randint(1, 3))]
        sizes = [len(render(pair, tokenizer).ids) - 1 for pair in exchanges]
        while 1 + sum(sizes) > MODEL.context:
            shortest = sizes.index(min(sizes))
            del exchanges[shortest], sizes[shortest]
        if exchanges:
            tokens -= 1 + sum(sizes)
            yield [message for pair in exchanges for message in pair]


def _try_out(model: TrainedModel, task: StoryTask) -> dict[str, Any]:
    engine = Engine(model, EngineConfig(rows=16))

    def ask(requests: list[str]) -> list[Completion]:
        asked = ([{"role": "user", "content": request}] for request in requests)
        prompts = [chat_prompt(m, model.tokenizer, model.config.context)[0] for m in asked]
        sampling = Sampling(max_tokens=model.config.context, seed=0)
        return complete(engine, prompts, sampling, tools=True)

    subjects = task.held_out()
    random.Random(0).shuffle(subjects)
    stories = [reply.text for reply in ask([subject.request() for subject in subjects])]
    sums = generated.held_out(generated.arithmetic, HELD_OUT_SUMS)
    questions = [problem.prompt[0]["content"] for problem in sums]
    shown = ["Hello!", "Who are you?", "Count to 7.", *(f"Spell {w}." for w in task.things[:1])]
    shown += questions[:2] + ([] if subjects else [Subject().request()])
    turns = list(zip(shown, map(transcript, ask(shown)), strict=True))
    turns += [(s.request(), story) for s, story in zip(subjects[:2], stories, strict=False)]
    return {
        "transcript": [{"user": request, "assistant": reply} for request, reply in turns],
        "held_out_requests": len(subjects),
        "asked": mention_rates(subjects, stories),
        # Each story against the next request: how often it would match by luck.
        "by_chance": mention_rates(subjects[1:] + subjects[:1], stories),
        "held_out_sums": len(sums),
        "calculated": sum(map(is_calculated, ask(questions), sums)) / len(sums),
    }


def is_calculated(reply: Completion, problem: Problem) -> bool:
    """The calculator gave the answer, and the model passed it on."""
    result = {"type": "python_output", "text": problem.answer}
    return result in reply.parts and rewards.by_last_number(reply.text, problem) == 1


def describe(report: dict[str, Any]) -> str:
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
    lines += [
        f"{key.title()} it knows: {', '.join(report[key])}."
        for key in ("names", "things")
        if report[key]
    ]
    return printable("\n".join(lines))
