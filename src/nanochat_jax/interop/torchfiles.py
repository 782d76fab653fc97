"""Reads and writes PyTorch's .pt files of tensors, without PyTorch.

Such a file is a zip of one pickle and the tensors' bytes. The pickle is read with stand-ins for the
few things that it may name, so nothing in it can run.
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
    """Where a tensor lies in its storage. The offset and the strides count elements."""

    kind: str  # one of STORAGES
    key: str  # the name of the storage's file in the zip
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Makes a `_View` of each tensor, and refuses whatever a file of weights doesn't need."""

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
    """Lists the tensors of a .pt file, without reading any."""
    with _blaming(path), zipfile.ZipFile(path) as archive:
        [index] = [item for item in archive.infolist() if item.filename.endswith("/data.pkl")]
        root = index.filename.removesuffix("data.pkl")
        if index.file_size > MOST_PICKLE_BYTES:
            raise ValueError("its index is too large")
        byte_order = root + "byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise ValueError("it is big-endian")
        with archive.open(index) as file:
            loaded = dict(_Unpickler(file).load())
        tensors = {}
        for name, view in loaded.items():
            if not (isinstance(name, str) and isinstance(view, _View)):
                raise ValueError(f"{name} is no tensor")
            shape = tuple(map(int, view.shape))
            tensors[name] = Stored(shape, functools.partial(_read, path, root, name, view))
        return tensors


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
    """Turns any failure in the block into a message that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not a file of weights as nanochat writes it ({part}{error}). "
            "Fetch it again."
        ) from None


def write_tensors(path: Path, content: Mapping[str, Tensor] | Tensor) -> None:
    """Writes what `torch.save` writes for a dictionary of tensors, or for one tensor."""
    if isinstance(content, Mapping):
        arrays = list(content.values())
        items = b"".join(
            _pickled_value(name) + _pickled_tensor(array, str(key))
            for key, (name, array) in enumerate(content.items())
        )
        pickled = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    else:
        arrays = [content]
        pickled = _pickled_tensor(content, "0")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.PROTO + b"\2" + pickled + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        for key, array in enumerate(arrays):
            archive.writestr(f"archive/data/{key}", array.tobytes())
        archive.writestr("archive/version", "3\n")


def _pickled_tensor(array: Tensor, key: str) -> bytes:
    """Returns the opcodes of a call that rebuilds the tensor from the storage of this key.

    They are put together by hand, since `pickle` names only functions that it can import.
    """
    kind = next(name for name, dtype in STORAGES.items() if array.dtype == dtype)
    storage = _pickled_tuple(
        _pickled_value("storage"),
        _pickled_name("torch", kind),
        _pickled_value(key),
        _pickled_value("cpu"),
        _pickled_value(array.size),
    )
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    arguments = _pickled_tuple(
        storage + pickle.BINPERSID,
        _pickled_value(0),  # the offset
        _pickled_value(array.shape),
        _pickled_value(strides),
        _pickled_value(False),  # requires_grad
        _pickled_name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,  # hooks
    )
    return _pickled_name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _pickled_name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickled_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _pickled_value(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # without the protocol and the stop
