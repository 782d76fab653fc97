"""Upstream's own code as the judge of `import` and `export`. It needs torch, and a git checkout.

python benchmarks/round_trip.py --upstream CHECKOUT --checkpoint FOLDER

FOLDER, which upstream wrote, is imported, exported and loaded by upstream's loader. Then upstream's
model at several commits makes and saves random weights, which are imported.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import nanochat_jax
from nanochat_jax.debug.inspect import activations
from nanochat_jax.inference.trained import load
from nanochat_jax.runtime.console import aligned

# With the flags that the import needs.
COMMITS = {
    "3a5e0bc": ("13 October 2025", {}),
    "ccf4b7f": ("7 January 2026", {}),
    "b62a5bc": ("16 January, before value embeddings", {}),
    "41bb2ea": ("29 January", {"logit_cap": 15}),
    "1076f97": ("4 March", {"logit_cap": 20}),
    "6ed7d1d": ("9 March", {}),
    "92d63d4": ("3 July", {}),
}
LOGITS = """
ids = torch.randint(model.config.vocab_size, (1, model.config.sequence_len))
with torch.no_grad():
    np.savez(out / "judged.npz", ids=ids[0].numpy(), logits=model(ids)[0].numpy())
"""
START = """
import json, pathlib, sys, numpy as np, torch
out = pathlib.Path(sys.argv[1])
torch.manual_seed(0)
"""
LOAD = """
from nanochat.checkpoint_manager import load_model
from nanochat.tokenizer import get_token_bytes
model, tokenizer, _ = load_model("base", torch.device("cpu"), phase="eval")
assert get_token_bytes()[tokenizer.encode("é the")].sum() == 6
"""
# Older commits round their rotary tables to bfloat16 and assert that, which is turned off here.
MAKE = """
torch.Tensor.bfloat16 = lambda tensor: tensor
from nanochat.gpt import GPT, GPTConfig
config = GPTConfig(sequence_len=1024, vocab_size=256, n_layer=4, n_head=2, n_kv_head=2, n_embd=64)
if hasattr(config, "window_pattern"):
    config.window_pattern = "SSSL"
model = GPT(config)
model.init_weights()
for weight in model.float().parameters():
    weight.data.normal_(0.5 * (weight.ndim < 2), 0.2)
torch.save(model.state_dict(), out / "model_000001.pt")
(out / "meta_000001.json").write_text(json.dumps({"model_config": vars(config)}))
"""


def judged(code: str, source: Path, out: Path) -> None:
    environment = os.environ | {"PYTHONPATH": str(source), "NANOCHAT_BASE_DIR": str(out)}
    options = ["-O"] if code is MAKE else []
    command = [sys.executable, *options, "-c", START + code + LOGITS, out]
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def largest_error(run: Path, folder: Path) -> str:
    theirs = np.load(folder / "judged.npz")
    ours = activations(load(run), theirs["ids"].tolist(), "logits")["logits"]
    return f"{np.abs(ours - theirs['logits']).max():.1e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    flags, table = parser.parse_args(), [["", "largest error in a logit"]]
    with tempfile.TemporaryDirectory() as scratch:
        run, back = Path(scratch, "run"), Path(scratch, "back")
        nanochat_jax.import_run(flags.checkpoint, run, stage="base")
        nanochat_jax.export(run, back, format="nanochat")
        judged(LOAD, flags.upstream, back)
        table.append(["exported again, in upstream's loader", largest_error(run, back)])
        for commit, (day, options) in COMMITS.items():
            (folder := Path(scratch, commit)).mkdir()
            source = subprocess.check_output(
                ["git", "-C", flags.upstream, "archive", commit, "nanochat"]
            )
            subprocess.run(["tar", "-xC", folder], input=source, check=True)
            judged(MAKE, folder, folder)
            nanochat_jax.import_run(folder, folder / "run", tokenizer="bytes", **options)
            table.append([f"imported from {commit}, {day}", largest_error(folder / "run", folder)])
    print(aligned(table))
