"""A few made-up records in the layout of each published task, and of the CORE bundle."""

import yaml
from helpers import conversation, write_csv, write_jsonl

from nanochat_jax.runs.scores import CORE_TASKS

NUMBERS = range(2, 8)
ARC = [
    {"question": f"{n}?", "choices": {"text": list("xyz"), "label": list("123")}, "answerKey": "2"}
    for n in NUMBERS
]
RECORDS = {
    "smoltalk": [{"messages": conversation(f"Say {n}.", f"{n}.")} for n in NUMBERS],
    "mmlu": [{"question": f"{n}?", "choices": list("wxyz"), "answer": n % 4} for n in NUMBERS],
    "arc-easy": ARC,
    "arc-challenge": ARC[::-1],
    "gsm8k": [
        {"question": f"Twice {n}?", "answer": f"It is <<2*{n}={2 * n}>>{2 * n}.\n#### {2 * n}"}
        for n in NUMBERS
    ],
    "humaneval": [
        {
            "prompt": "import math\n\ndef f():\n",
            "canonical_solution": f"    return math.isqrt({n * n})\n",
            "entry_point": "f",
            "test": f"def check(candidate):\n    assert candidate() == {n}\n",
        }
        for n in NUMBERS[:2]
    ],
}
FOLDERS = {"arc-easy": "arc/ARC-Easy", "arc-challenge": "arc/ARC-Challenge"}
CORE = {
    "multiple_choice": [
        {"query": f"Tom had {n}", "choices": ["big cats.", "bells."], "gold": n % 2}
        for n in NUMBERS
    ],
    "schema": [
        {"context_options": [f"{n} Tom", f"{n} Qxz"], "continuation": "was happy.", "gold": n % 2}
        for n in NUMBERS
    ],
    "language_modeling": [{"context": f"{n} said ", "continuation": "t"} for n in NUMBERS],
}


def write_task_data(root):
    for name, records in RECORDS.items():
        folder = root / FOLDERS.get(name, name)
        folder.mkdir(parents=True)
        for split in ("train", "test"):
            write_jsonl(folder / f"{split}.jsonl", records)
    (root / "core/eval_data").mkdir(parents=True)
    tasks, labels = [], [name.removeprefix("core/") for name in CORE_TASKS]
    for place, label in enumerate(labels):
        kind = list(CORE)[place % 3]
        write_jsonl(root / f"core/eval_data/{label}.jsonl", CORE[kind])
        task = {"label": label, "dataset_uri": f"{label}.jsonl", "icl_task_type": kind}
        tasks.append(task | {"num_fewshot": [4 * (place % 2)]})
    (root / "core/core.yaml").write_text(yaml.safe_dump({"icl_tasks": tasks}))
    chances = [{"Eval Task": label, "Random baseline": 2 * n} for n, label in enumerate(labels)]
    write_csv(root / "core/eval_meta_data.csv", chances)
    return root
