from collections.abc import Callable

def has_kernels_for(gpu: int, /) -> bool: ...
def run(
    addresses_and_bytes: dict[str, tuple[int, int]],
    backward: bool,
    reverse: bool,
    tokens: int,
    sequences: int,
    longest: int,
    input_width: int,
    hidden: int,
    output_width: int,
    dtype: str,
    threads: int,
    gpu: int,
    stream: int,
    allocate: Callable[[int], object],
    /,
) -> None: ...
