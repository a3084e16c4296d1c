"""The CUDA kernels: see csrc/kernels/cuda/kernels.h. Pointers are addresses, and structs tuples."""

_Members = tuple[int, ...]

TERMS_PER_PIECE: int

def problem(device: int, /) -> str: ...
def pool(queue: _Members, arena: _Members, bags: _Members, count: int, out: int, /) -> None: ...
def weight_gradients(
    queue: _Members, arena: _Members, bags: _Members, count: int, gradient: int, out: int, /
) -> None: ...
def sum_gradients(
    queue: _Members,
    terms: _Members,
    count: int,
    rows: int,
    dim: int,
    pieces: int,
    out: int,
    squares: int,
    /,
) -> None: ...
def norms(queue: _Members, squares: int, starts: int, tables: int, out: int, /) -> None: ...
def update(queue: _Members, arena: _Members, steps: _Members, sums: int, /) -> None: ...
def gather(
    queue: _Members, slotted: int, slots: int, count: int, row_bytes: int, packed: int, /
) -> None: ...
def scatter(
    queue: _Members, slotted: int, slots: int, count: int, row_bytes: int, packed: int, /
) -> None: ...
