"""Reads and writes upstream nanochat's tokenizer.pkl, which is a pickled tiktoken.Encoding.

A pickle can run code as it is loaded. Here it only ever reaches a stand-in class, so it can't.
"""

import pickle
from pathlib import Path
from typing import Any

from nanochat_jax.data.tokenizer import SPLIT_PATTERN, Control, Tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.runs.folder import Run, split_step

NAME = "tokenizer.pkl"


def named_tokenizer(choice: str | Path) -> Tokenizer:
    """Loads what --tokenizer names: "bytes", upstream's file or folder, a run or prepared data."""
    if choice == "bytes":
        return Tokenizer.for_bytes()
    if split_step(Path(choice))[1] is not None:
        return Tokenizer.load(Run.open(Path(choice)).folder)
    pickled = find_pickle(Path(choice))
    return read_pickled_tokenizer(pickled) if pickled else Tokenizer.load(Path(choice))


def find_pickle(path: Path) -> Path | None:
    """Returns the file itself, or the one in upstream's folder or in that folder's tokenizer/."""
    candidates = [path / NAME, path / "tokenizer" / NAME]
    if path.suffix == ".pkl":
        candidates.insert(0, path)
    return next((file for file in candidates if file.is_file()), None)


def write_pickled_tokenizer(tokenizer: Tokenizer, path: Path) -> None:
    import tiktoken

    ranks = {token: rank for rank, token in enumerate(tokenizer.tokens)}
    control = {tokenizer.spelling(number).decode(): number for number in tokenizer.control}
    pattern = tokenizer.pattern or SPLIT_PATTERN  # bytes don't merge, however they are split
    encoding = tiktoken.Encoding(
        "rustbpe", pat_str=pattern, mergeable_ranks=ranks, special_tokens=control
    )
    path.write_bytes(pickle.dumps(encoding))


def read_pickled_tokenizer(path: Path) -> Tokenizer:
    with path.open("rb") as file:
        try:
            return _as_tokenizer(_Unpickler(file).load())
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} is not a tokenizer as nanochat writes it ({error}). Fetch it again."
            ) from None


class _EncodingStandIn:
    """Stands in for the Encoding. It only keeps what it is handed."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A pickle can call only what this returns. A new class each time, as it could alter one.
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which was not run")
        return type("Encoding", (_EncodingStandIn,), {})


def _as_tokenizer(loaded: Any) -> Tokenizer:
    """Builds a tokenizer from what was unpickled. Raises ValueError if it isn't nanochat's."""
    match loaded:
        case _EncodingStandIn(
            state={
                "pat_str": str(pattern),
                "mergeable_ranks": dict(ranks),
                "special_tokens": special_tokens,
            }
        ):
            tokens = sorted(ranks, key=ranks.__getitem__)
        case _:
            raise ValueError("it holds no tiktoken encoding")
    if [ranks[token] for token in tokens if type(token) is bytes] != list(range(len(tokens))):
        raise ValueError("its tokens aren't bytes that are numbered from 0")
    control = {f"<|{name}|>": len(tokens) + place for place, name in enumerate(Control._fields)}
    if special_tokens != control:
        raise ValueError("its control tokens aren't nanochat's nine")
    return Tokenizer.checked(tokens, pattern)
