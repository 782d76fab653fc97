"""Drives GPT-2 through our CORE scorer, and compares with what upstream's own scorer gave.

    pip install torch transformers
    python benchmarks/core_gpt2.py [--task-data DIR]

It exits with status 1 if a task differs by more than one example.
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanochat_jax.evals.core import Scorer, core_tasks, score_core_task
from nanochat_jax.evals.likelihood import Continuation, ContinuationScore, windows
from nanochat_jax.tasks.catalogue import task_folder

MODEL = "openai-community/gpt2"
# In float32. Between them they have all three types of task, and few-shot prompts.
UPSTREAM = {"copa": 0.630, "winograd": 0.5934, "openbook_qa": 0.278, "bigbench_operators": 0.0857}


def gpt2_scorer() -> Scorer:
    """Returns GPT-2 as a scorer, which runs one window at a time."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    context = model.config.n_positions

    @torch.inference_mode()
    def score_alone(continuation: Continuation) -> ContinuationScore:
        score = ContinuationScore(is_cropped=len(continuation.ids) - 1 > context)
        for inputs, targets in windows(continuation, context):
            logits = model(torch.tensor([inputs]), logits_to_keep=len(targets)).logits[0]
            score.nats -= logits.log_softmax(1)[range(len(targets)), targets].sum().item()
            score.is_greedy &= logits.argmax(1).tolist() == targets
        return score

    def score_all(continuations: Iterable[Continuation]) -> list[ContinuationScore]:
        return [score_alone(continuation) for continuation in continuations]

    return Scorer(lambda text: [tokenizer.bos_token_id, *tokenizer.encode(text)], score_all)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task-data", type=Path, help="holds the bundle, which is else downloaded")
    tasks = core_tasks(task_folder(parser.parse_args().task_data))
    scorer = gpt2_scorer()
    gaps = []
    for label, expected in UPSTREAM.items():
        score = score_core_task(scorer, tasks[f"core/{label}"])
        gaps.append(round(abs(score.value - expected) * score.examples))
        print(
            f"{label}: {score.value:.4f} against {expected}, which is {gaps[-1]} of "
            f"{score.examples} examples apart",
            flush=True,
        )
    sys.exit(max(gaps) > 1)


if __name__ == "__main__":
    main()
