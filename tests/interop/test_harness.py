"""lm-evaluation-harness, on tasks in local files."""

import json

import pytest
import yaml
from helpers import write_jsonl

pytestmark = pytest.mark.extras
pytest.importorskip("lm_eval", reason="the lm-eval extra isn't installed")

TEXTS = ["Once upon a time, a café opened 🙂", "Tom had a red ball. " * 12, "The end."]
CHOICES = [" a ball.", " qzx."]
TASKS = {
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_text": "Tom had",
        "doc_to_choice": [choice.strip() for choice in CHOICES],
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "Once upon",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 20},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_the_harness_agrees_with_score_and_generate(cli, base, tmp_path):
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}}
    for name, task in TASKS.items():
        whole = task | data | {"task": name, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(whole))
    theirs = ["--tasks", *TASKS, "--include_path", tmp_path, "--log_samples"]
    status, _, messages = cli("harness", base, "--", *theirs, "--output_path", tmp_path / "out")
    assert status == 0, messages

    def responses(name):
        [samples] = tmp_path.rglob(f"samples_{name}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]

    scored = json.loads(cli("score", base, path, "--json")[1])
    nats = [one["nats"] for one in scored]
    assert [-float(value) for [value] in responses("rolling")] == pytest.approx(nats, rel=1e-5)
    [results] = tmp_path.rglob("results_*.json")
    bits = sum(one["bits_per_byte"] * one["bytes"] for one in scored) / len("".join(TEXTS).encode())
    found = json.loads(results.read_text())["results"]["rolling"]["bits_per_byte,none"]
    assert found == pytest.approx(bits, rel=1e-5)

    write_jsonl(path, [{"text": f"Tom had{end}"} for end in ["", *CHOICES]])
    start, *wholes = (one["nats"] for one in json.loads(cli("score", base, path, "--json")[1]))
    found = [float(logprob) for logprob, _ in responses("choosing")[0]]
    assert found == pytest.approx([start - whole for whole in wholes], abs=1e-3)

    flags = ["--prompt", "Once upon", "--temperature", 0, "--max-tokens", 20, "--stop", "e"]
    text = json.loads(cli("generate", base, *flags, "--json")[1])["text"]
    assert text and responses("writing")[0] == [text]
