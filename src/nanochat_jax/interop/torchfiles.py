"""PyTorch's .pt files of tensors, without PyTorch: a zip of one pickle and the tensors' bytes.

The pickle is read with stand-ins for the few things that it may name, so nothing in it can run.
"""

import functools
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nanochat_jax.errors import UserError
from nanochat_jax.interop.layouts import Stored, Tensor

STORAGES: dict[str, Any] = {
    "FloatStorage": np.float32,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "HalfStorage": np.float16,
    "DoubleStorage": np.float64,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
}
MOST_PICKLE_BYTES = 2**26  # it holds only names and shapes


class _View(NamedTuple):
    kind: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made anew, since a pickle can set attributes of what it is given.
        if module == "torch" and name in STORAGES:
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return type("Weights", (dict,), {})
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(
                storage[0], storage[1], offset, shape, strides
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise UserError(f"it names {module}.{name}, which was not run")

    def persistent_load(self, place: Any) -> tuple[str, str]:
        return place[1], place[2]


def read_tensors(path: Path) -> dict[str, Stored]:
    with _blaming(path), zipfile.ZipFile(path) as archive:
        [index] = [item for item in archive.infolist() if item.filename.endswith("/data.pkl")]
        root = index.filename.removesuffix("data.pkl")
        if index.file_size > MOST_PICKLE_BYTES:
            raise ValueError("its index is too large")
        if (
            root + "byteorder" in archive.namelist()
            and archive.read(root + "byteorder") != b"little"
        ):
            raise ValueError("it is big-endian")
        with archive.open(index) as file:
            loaded = dict(_Unpickler(file).load())
        for name, view in loaded.items():
            if not (isinstance(name, str) and isinstance(view, _View)):
                raise ValueError(f"{name} is no tensor")
        return {
            name: Stored(
                tuple(map(int, view.shape)), functools.partial(_read, path, root, name, view)
            )
            for name, view in loaded.items()
        }


def write_tensors(path: Path, content: Mapping[str, Tensor] | Tensor) -> None:
    """What `torch.save` writes for a dictionary of tensors, or for one."""
    named = content if isinstance(content, Mapping) else {"": content}
    pickled = [_pickled(array, str(key)) for key, array in enumerate(named.values())]
    if isinstance(content, Mapping):
        items = (_plain(name) + tensor for name, tensor in zip(named, pickled, strict=True))
        pickled = [pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join([pickle.PROTO, b"\2", *pickled, pickle.STOP]))
        archive.writestr("archive/byteorder", "little")
        for key, array in enumerate(named.values()):
            archive.writestr(f"archive/data/{key}", array.tobytes())
        archive.writestr("archive/version", "3\n")


def _read(path: Path, root: str, name: str, view: _View) -> Tensor:
    with _blaming(path, f"{name}: "), zipfile.ZipFile(path) as archive:
        dtype = np.dtype(STORAGES[view.kind])
        strides = [stride * dtype.itemsize for stride in view.strides]
        content = archive.read(f"{root}data/{view.key}")  # checks its CRC
        # NumPy refuses a view that leaves its buffer, unless the buffer is empty.
        if not content or min([view.offset, *strides]) < 0:
            raise ValueError("it lies outside its bytes")
        return np.ndarray(view.shape, dtype, content, view.offset * dtype.itemsize, strides)


@contextmanager
def _blaming(path: Path, part: str = "") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not a file of weights as nanochat writes it ({part}{error}). "
            "Fetch it again."
        ) from None


def _pickled(array: Tensor, key: str) -> bytes:
    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def tupled(*parts: bytes) -> bytes:
        return b"".join([pickle.MARK, *parts, pickle.TUPLE])

    kind = next(name for name, dtype in STORAGES.items() if array.dtype == dtype)
    storage = tupled(
        _plain("storage"), named("torch", kind), *map(_plain, (key, "cpu", array.size))
    )
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    no_hooks = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = map(_plain, (0, array.shape, strides, False))
    called = tupled(storage + pickle.BINPERSID, *arguments, no_hooks)
    return named("torch._utils", "_rebuild_tensor_v2") + called + pickle.REDUCE


def _plain(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # without the protocol and the stop
