"""What differs between array libraries. None is imported here before one of its arrays has been seen."""

import functools
import importlib
from typing import Any

TYPE_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i8": "int8",
    "i32": "int32",
    "i64": "int64",
}


def short_type_name(dtype: Any) -> str:
    """polygemm's name for any library's type, or for a type's name."""
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    return next((short for short, long in TYPE_NAMES.items() if long == name), name)


class Library:
    """A library that follows the array API standard. It has no current stream, so a call waits for its work."""

    is_torch = False
    on_host = False
    has_buffer = False
    immutable = False
    allocate: Any = None
    openmp_user: str | None = None

    def namespace(self, array: Any) -> Any:
        """The module with the library's functions."""
        return array.__array_namespace__()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """A new array on the device of `like`."""
        namespace = self.namespace(like)
        return namespace.empty(shape, dtype=getattr(namespace, TYPE_NAMES[dtype]), device=like.device)

    def arange(self, like: Any, count: int) -> Any:
        """The integers below `count`, where they can meet `like`."""
        return self.namespace(like).arange(count)

    def export(self, array: Any, stream: int | None) -> Any:
        """The array's DLPack capsule, ready for use on `stream`, or else on the library's current one."""
        stream = stream if array.__dlpack_device__()[0] != 1 else None
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The library predates DLPack 1.0.
            return array.__dlpack__(stream=stream)

    def occupied(self, grid: Any) -> Any:
        """Which blocks hold anything but zeros, in an array of `[block rows, rows, block columns, columns]`."""
        return grid.any(1).any(2)

    def stream_handle(self, ordinal: int) -> int | None:
        """The handle of the current stream of a GPU, if the library has one."""
        return None

    def cached(self, table: Any, device: Any) -> tuple[Any, Any]:
        """What an embedding cache holds of its table, and an array on the device that the cache is on."""
        if device is not None:
            raise ValueError("`device` needs a PyTorch tensor as the table; any other is cached on its own device")
        return table, table


class Jax(Library):
    has_buffer = True
    immutable = True

    def __init__(self) -> None:
        jax = importlib.import_module("jax")

        # A compiled function is dispatched in a tenth of the time. Its unused argument gives it the device.
        @functools.lru_cache(1024)
        def allocator(shape: tuple[int, ...], dtype: str) -> Any:
            return jax.jit(lambda _: jax.numpy.empty(shape, TYPE_NAMES[dtype]), keep_unused=True)

        self.allocator = allocator

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return self.allocator(shape, dtype)(like)


class NumPy(Library):
    on_host = True
    has_buffer = True

    def __init__(self) -> None:
        self.module = importlib.import_module("numpy")
        self.allocate = self.module.empty

    def namespace(self, array: Any) -> Any:
        return self.module

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return self.module.empty(shape, TYPE_NAMES[dtype])

    def export(self, array: Any, stream: int | None) -> Any:
        try:
            return array.__dlpack__(max_version=(1, 0))
        except (BufferError, TypeError):
            # NumPy cannot export the bfloat16 of ml_dtypes. The tuple tells the native side what the bits mean.
            if array.dtype.name == "bfloat16":
                return (super().export(array.view("float16"), None),)
            return super().export(array, None)


class CuPy(Library):
    PER_THREAD_STREAM = 2
    NO_WAIT = -1

    def __init__(self) -> None:
        self.module = importlib.import_module("cupy")

    def namespace(self, array: Any) -> Any:
        return self.module

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        # Entering a device takes as long as allocating.
        if like.data.device_id == self.module.cuda.runtime.getDevice():
            return self.module.empty(shape, TYPE_NAMES[dtype])
        with like.device:
            return self.module.empty(shape, TYPE_NAMES[dtype])

    def export(self, array: Any, stream: int | None) -> Any:
        return array.__dlpack__(stream=self.NO_WAIT if stream is None else stream)

    def stream(self, ordinal: int) -> Any:
        return self.module.cuda.get_current_stream(ordinal)

    def stream_handle(self, ordinal: int) -> int | None:
        handle: int = self.stream(ordinal).ptr
        return None if handle == self.PER_THREAD_STREAM else handle


class Torch(Library):
    is_torch = True

    def __init__(self) -> None:
        self.module = torch = importlib.import_module("torch")
        self.types = {short: getattr(torch, long) for short, long in TYPE_NAMES.items()}
        self.openmp_user = torch._C.__file__ if torch.backends.openmp.is_available() else None
        self.is_grad_enabled = torch.is_grad_enabled
        # Autograd must learn that an output was overwritten, in case a backward pass needs its old value.
        self.increment_version = torch.autograd.graph.increment_version

    def namespace(self, array: Any) -> Any:
        return self.module

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        # PyTorch reads separate lengths faster than a tuple, but needs at least one argument.
        return like.new_empty(*shape or [()], dtype=self.types[dtype])

    def arange(self, like: Any, count: int) -> Any:
        return self.module.arange(count, device=like.device)

    def export(self, array: Any, stream: int | None) -> Any:
        if stream is None:
            return self.module.utils.dlpack.to_dlpack(array)
        return super().export(array.detach(), stream)

    def occupied(self, grid: Any) -> Any:
        # On the CPU, `any` takes three times as long as the maximum of bytes does.
        return grid.bool().view(self.module.uint8).amax(1).any(2) if grid.is_cpu else super().occupied(grid)

    def stream(self, ordinal: int) -> Any:
        return self.module.cuda.current_stream(ordinal)

    def stream_handle(self, ordinal: int) -> int | None:
        return int(self.stream(ordinal).cuda_stream)

    def cached(self, table: Any, device: Any) -> tuple[Any, Any]:
        # An alias keeps the memory alive even if the caller points the tensor at other memory.
        table = table.detach()
        pinned = table.is_pinned()
        anchor = table.new_empty(0, device=device if device is not None else "cuda" if pinned else table.device)
        if anchor.device != table.device and not pinned:
            raise ValueError(f"`table` is on {table.device} and not pinned, so {anchor.device} cannot reach it")
        return table, anchor


LIBRARIES: dict[str, type[Library]] = {"torch": Torch, "numpy": NumPy, "cupy": CuPy, "jax": Jax, "jaxlib": Jax}


@functools.cache
def _library(package: str) -> Library:
    return LIBRARIES.get(package, Library)()


def library_of(array_type: type) -> Library:
    """The library of a type of array, or of the type that it derives from."""
    packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
    return _library(next((package for package in packages if package in LIBRARIES), ""))
