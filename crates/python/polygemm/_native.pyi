from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from typing_extensions import Self

_Array = TypeVar("_Array")
_Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]

__version__: str

class Bsr:
    def __new__(cls, crow: Any, col: Any, values: Any, shape: Sequence[int]) -> Self: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def block(self) -> tuple[int, int]: ...
    @property
    def crow(self) -> list[int]: ...
    @property
    def col(self) -> list[int]: ...
    def _set_values(self, values: Any) -> None: ...
    def _with_values(self, values: Any) -> Bsr: ...

def gemm(
    a: _Array,
    b: Any,
    *,
    input: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    left_alpha: Any = None,
    right_alpha: Any = None,
    activation: _Activation | str | None = None,
    out: _Array | None = None,
    out_dtype: Any = None,
    tf32: bool = False,
) -> _Array: ...
def bsr_addmm(
    input: Any,
    bsr: Bsr,
    dense: _Array,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    left_alpha: Any = None,
    right_alpha: Any = None,
    activation: _Activation | str | None = None,
    out: _Array | None = None,
    out_dtype: Any = None,
    tf32: bool = False,
) -> _Array: ...
def cache_lookup(
    keys: _Array,
    tags: Any,
    invalid_index: int = -1,
    *,
    out: _Array | None = None,
    misses: Any = None,
    limit: Any = None,
) -> _Array: ...
def run_command(program: Sequence[str], arguments: Sequence[str]) -> int: ...
