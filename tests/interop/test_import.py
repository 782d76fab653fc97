"""`import` and `export`, without PyTorch. test_transformers.py has the outside judges."""

import json
import os
import pickle
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import ml_dtypes
import numpy as np
import pytest
import reference
from helpers import QUIET, TINY, assert_same_bits, full_logits, plant_run, random_params
from safetensors.numpy import load_file

from nanochat_jax.config import FinetuneConfig, LoraConfig, SftConfig, settings
from nanochat_jax.config.commands import ImportOptions
from nanochat_jax.data.tokenizer import SPLIT_PATTERN, Tokenizer
from nanochat_jax.data.upstream_tokenizer import write_pickled_tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.inference.trained import load
from nanochat_jax.interop import torchfiles
from nanochat_jax.interop.exporting import export
from nanochat_jax.interop.importing import import_run
from nanochat_jax.interop.layouts import UPSTREAM
from nanochat_jax.interop.upstream import SIZES
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.sft import sft

OLD = replace(TINY, **settings.ARCHITECTURE_2025)
LAMBDAS = replace(OLD, context=512, layer_scalars=True, window_pattern="SSSL", short_window=256)
GATED = replace(LAMBDAS, value_embeddings="per_layer", value_gate_channels=32, value_gate_scale=2.0)
MARCH = replace(TINY, context=2048, smear=False, backout=False, qk_scale=1.15, short_window=768)


def tokenizer_of(size):
    tokens = [bytes([n]) for n in range(256)] + [b"a" * n for n in range(2, size - 263)]
    return Tokenizer(tokens, SPLIT_PATTERN)


def upstream_folder(folder, config=TINY, place="base_checkpoints/d2", step=7, edit=None, **meta):
    config = config.resolve(300)
    params = random_params(config, step)
    tensors = {UPSTREAM.name(k): UPSTREAM.theirs(k, np.asarray(v)) for k, v in params.items()}
    sizes = {theirs: getattr(config, ours) for theirs, ours in SIZES.items()}
    sizes |= {"window_pattern": config.window_pattern} if config.layer_scalars else {}
    if edit:
        edit(tensors, sizes)
    (folder / place).mkdir(parents=True, exist_ok=True)
    torchfiles.write_tensors(folder / place / f"model_{step:06d}.pt", tensors)
    (folder / place / f"meta_{step:06d}.json").write_text(
        json.dumps({"model_config": sizes} | meta)
    )
    (tokens := folder / ("tokenizer" if place else "")).mkdir(exist_ok=True)
    write_pickled_tokenizer(tokenizer_of(300), tokens / "tokenizer.pkl")
    return config, params


def test_upstreams_real_checkpoint_gives_its_text_and_its_scores(cli, tmp_path):
    if not (folder := os.environ.get("NANOCHAT_UPSTREAM_CHECKPOINT")):
        pytest.skip("NANOCHAT_UPSTREAM_CHECKPOINT names no folder that upstream wrote")
    expected, run = json.loads(Path(folder, "expected.json").read_text()), tmp_path / "run"
    assert cli("import", folder, "--out", run)[0] == 0
    for case in expected["greedy"]:
        flags = ["--prompt", case["prompt"], "--max-tokens", case["max_tokens"], "--json"]
        assert json.loads(cli("generate", run, "--temperature", 0, *flags)[1])["ids"] == case["ids"]
    (file := tmp_path / "texts.json").write_text(json.dumps(expected["scores"]))
    for found, case in zip(
        json.loads(cli("score", run, file, "--json")[1]), expected["scores"], strict=True
    ):
        assert (found["nats"], found["bytes"]) == (
            pytest.approx(case["nats"], abs=1e-3),
            case["bytes"],
        )
        assert Tokenizer.load(run).encode(case["text"]) == case["ids"][1:]


def test_upstreams_own_tensors_give_its_logits_and_go_back_as_they_came(tmp_path):
    theirs = load_file(reference.FIXTURES / "gqa-window/weights.safetensors")
    torchfiles.write_tensors(
        tmp_path / "model_000003.pt", {f"_orig_mod.{k}": v for k, v in theirs.items()}
    )
    (tmp_path / "meta_000003.json").write_text(json.dumps(reference.CASE))
    Tokenizer([bytes([n]) for n in range(reference.CONFIG.vocab_size - 9)], None).save(tmp_path)
    import_run(tmp_path, tmp_path / "run", ImportOptions(tokenizer=str(tmp_path)))
    model = load(tmp_path / "run")
    logits = full_logits(model.config, model.params, reference.FORWARD["inputs"][0])
    np.testing.assert_allclose(logits, reference.FORWARD["logits"][0], atol=1e-4)

    export(tmp_path / "run", "nanochat", tmp_path / "back")
    back = torchfiles.read_tensors(tmp_path / "back/base_checkpoints/d4/model_000003.pt")
    assert_same_bits({name: tensor.read() for name, tensor in back.items()}, theirs)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (replace(OLD, vocab_multiple=1), {}),
        (OLD, {}),
        (LAMBDAS, {}),
        (replace(GATED, logit_cap=20.0), {"logit_cap": 20}),
        (MARCH, {}),
    ],
    ids=["unpadded", "2025", "lambdas", "gates", "march"],
)
def test_each_age_of_upstream_gets_its_constants(tmp_path, config, options):
    config, params = upstream_folder(tmp_path, config)
    import_run(tmp_path, tmp_path / "run", ImportOptions(**options))
    model = load(tmp_path / "run")
    assert model.config == config
    assert_same_bits(model.params, params)


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        (GATED, None, "Pass --logit-cap 15 if"),
        (TINY, lambda _, sizes: sizes.pop("window_pattern"), "Pass --window-pattern"),
        (TINY, lambda _, sizes: sizes.pop("n_embd"), "needs a whole number n_embd"),
        (TINY, lambda t, _: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (TINY, lambda t, _: t.pop("smear_lambda"), "smear_lambda is missing"),
        (TINY, lambda t, _: t.update(v0_lambdas=np.ones(2)), "v0_lambdas is unknown"),
        (
            TINY,
            lambda t, _: t.update(x0_lambdas=np.ones(3)),
            r"x0_lambdas has the shape \[3\], not \[2\]",
        ),
        (
            TINY,
            lambda t, _: t.update(x0_lambdas=np.full(2, np.nan)),
            "x0_lambdas doesn't hold finite",
        ),
        (TINY, lambda _, sizes: sizes.update(vocab_size=301), "301 tokens, and the tokenizer 300"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, config, edit, message):
    upstream_folder(tmp_path, config, edit=edit)
    with pytest.raises(UserError, match=message):
        import_run(tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_pickle_that_names_anything_else_is_refused_with_nothing_run(cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    upstream_folder(tmp_path)
    with zipfile.ZipFile(tmp_path / "base_checkpoints/d2/model_000007.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"lm_head.weight": Trap()}))
    status, _, messages = cli("import", tmp_path, "--out", tmp_path / "run")
    assert (
        status == 2 and "mkdir, which was not run" in messages and not (tmp_path / "ran").exists()
    )


def test_a_damaged_file_is_refused(tmp_path):
    path, array = tmp_path / "a.pt", np.arange(600).astype(ml_dtypes.bfloat16).reshape(20, 30)
    torchfiles.write_tensors(path, {"a": array})
    assert_same_bits(torchfiles.read_tensors(path)["a"].read(), array)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(array.tobytes(), array[::-1].tobytes()))
    with pytest.raises(UserError, match="a: Bad CRC"):
        torchfiles.read_tensors(path)["a"].read()
    path.write_bytes(whole[:900])
    with pytest.raises(UserError, match="Fetch it again"):
        torchfiles.read_tensors(path)
    for content in (b"", bytes(8)):  # a view past its bytes would read the process's memory
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data/0", content)
        with pytest.raises(UserError):
            torchfiles._read(path, "", "a", torchfiles._View("FloatStorage", "0", 0, (99,), (1,)))


@pytest.mark.parametrize("kind", ["safetensors", "transformers"])
def test_an_export_of_a_later_release_is_refused(cli, base, tmp_path, kind):
    assert cli("export", base, "--format", kind, "--out", tmp_path / "out")[0] == 0
    for file in (tmp_path / "out").glob("*.json"):
        file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 2'))
    status, _, messages = cli("import", tmp_path / "out", "--out", tmp_path / "run")
    assert status == 2 and "has format version 2" in messages and "Upgrade" in messages


def test_the_latest_stage_is_taken_unless_another_is_asked_for(cli, tmp_path):
    home = tmp_path / "home"
    for place, step in (
        ("base_checkpoints/d2", 7),
        ("base_checkpoints/d2", 9),
        ("chatsft_checkpoints/d2", 3),
    ):
        upstream_folder(home, place=place, step=step)

    def imported(source, *flags):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        result = json.loads(cli("import", source, "--out", out, "--json", *flags)[1])
        return result["stage"], result["steps"], len(result["warnings"])

    assert imported(home) == ("sft", 3, 1)
    assert (
        imported(home, "--stage", "base")
        == imported(home / "base_checkpoints/d2")
        == ("pretrain", 9, 1)
    )
    assert imported(home, "--step", 7) == ("pretrain", 7, 0)
    assert (
        "It has base_checkpoints/d2/model_000007.pt"
        in cli("import", home, "--out", tmp_path / "x", "--stage", "rl")[2]
    )
    assert "has already finished" in cli("import", home, "--out", tmp_path / "1")[2]
    assert "other settings" in cli("import", home, "--out", tmp_path / "1", "--step", 7)[2]


def test_an_imported_run_takes_every_command(cli, tmp_path):
    upstream_folder(tmp_path, OLD, total_batch_size=256)
    run, chat = tmp_path / "run", tmp_path / "chat"
    (text := tmp_path / "a.txt").write_text("aaaa b")
    for command in (
        ["import", tmp_path, "--out", run],
        [
            "sft",
            "--init",
            run,
            "--data",
            "arithmetic:50",
            "--out",
            chat,
            "--train.steps",
            2,
            "--monitor.no-samples",
        ],
        ["chat", run, "--prompt", "a", "--max-tokens", 2],
        ["eval", run, "--tasks", "bpb", "--data", text],
        ["inspect", run],
        ["report", run, chat, "--out", tmp_path / "page"],
    ):
        status, _, messages = cli(*command)
        assert status == 0, messages
    assert Run.open(chat).result()["batch_tokens"] == 256


@pytest.mark.parametrize("kind", ["nanochat", "safetensors", "transformers"])
def test_an_export_imports_as_it_was(chat, tmp_path, kind):
    export(chat, kind, tmp_path / "out")
    assert len({file.stat().st_mode for file in (tmp_path / "out").rglob("*.*")}) == 1
    import_run(tmp_path / "out", tmp_path / "run")
    before, after = load(chat), load(tmp_path / "run")
    assert_same_bits(after.params, before.params)
    assert (after.config, after.tokenizer.fingerprint) == (
        before.config,
        before.tokenizer.fingerprint,
    )
    assert not Run.open(tmp_path / "run").is_base and Run.open(tmp_path / "run").is_synthetic
    with pytest.raises(UserError, match="is there already"):
        export(chat, kind, tmp_path / "out")


def test_an_adapter_is_merged(base, tmp_path):
    config = SftConfig(train=FinetuneConfig(steps=2), lora=LoraConfig(2), monitor=QUIET)
    sft(base, ["arithmetic:50"], tmp_path / "run", config)
    assert "is merged" in export(tmp_path / "run", "safetensors", tmp_path / "out")["warnings"][0]
    weights = load_file(tmp_path / "out/model.safetensors")
    assert_same_bits(weights, load(tmp_path / "run").params)
    assert not np.array_equal(weights["head.kernel"], load(base).params["head.kernel"])


def test_a_run_that_the_target_would_compute_differently_is_refused(cli, tmp_path):
    plant_run(
        tmp_path / "run",
        replace(TINY, attention_cap=30.0, short_window=8, smear=False, smear_channels=3),
    )
    status, _, messages = cli(
        "export", tmp_path / "run", "--format", "nanochat", "--out", tmp_path / "out"
    )
    assert status == 2 and not (tmp_path / "out").exists()
    assert (
        "short_window is 8, and there 128; model.smear is False, and there True; "
        "model.attention_cap is 30.0" in messages
    )


def test_settings_in_a_file_can_not_name_code_to_run(base, tmp_path):
    export(base, "safetensors", tmp_path / "out")
    (code := tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    stored = json.loads((path := tmp_path / "out/model.json").read_text())
    path.write_text(json.dumps(stored | {"model": stored["model"] | {"architecture": str(code)}}))
    with pytest.raises(UserError, match="architecture is no hash"):
        import_run(tmp_path / "out", tmp_path / "run")
    assert not (tmp_path / "ran").exists()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        folder, commit = self.server.folder, "c" * 40
        if self.path.startswith("/api/models/some/model"):
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            content = json.dumps({"id": "some/model", "sha": commit, "siblings": siblings}).encode()
        elif self.path.startswith(f"/some/model/resolve/{commit}/"):
            self.server.asked.add(name := self.path.rpartition("/")[2])
            content = (folder / name).read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
        for header in (
            ("Content-Length", len(content)),
            ("X-Repo-Commit", commit),
            ("ETag", len(content)),
        ):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_repository_of_the_hub_gives_only_the_files_that_are_needed(tmp_path, monkeypatch):
    _, params = upstream_folder(tmp_path / "repo", OLD, place="", mmlu_acc=0.3)
    (tmp_path / "repo/optim_000007_rank0.pt").write_bytes(b"large")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked = tmp_path / "repo", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert import_run("some/model", tmp_path / "run")["stage"] == "sft"
        with pytest.raises(UserError, match="HTTP 404"):
            import_run("some/other", tmp_path / "none")
        server.shutdown()
    assert server.asked == {"model_000007.pt", "meta_000007.json", "tokenizer.pkl"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    import_run("some/model", tmp_path / "offline")
    assert_same_bits(load(tmp_path / "offline").params, params)
