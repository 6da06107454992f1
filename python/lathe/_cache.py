from collections.abc import Iterable
from typing import Literal

from lathe import _native
from lathe._model import Model
from lathe._types import Array, Ids


class Sequence:
    """Tokens whose keys and values a cache holds. `Cache.sequence()` and `fork()` make one."""

    def __init__(self, native: _native.Sequence) -> None:
        self._native = native

    def __len__(self) -> int:
        return self._native.length()

    @property
    def tokens(self) -> list[int]:
        return self._native.tokens()

    def fork(self) -> "Sequence":
        """A sequence with the same tokens, which goes its own way from here. The two share their pages."""
        return Sequence(self._native.fork())

    __copy__ = fork

    def truncate(self, length: int) -> None:
        """Rolls back to the first `length` tokens."""
        self._native.truncate(length)


class Cache:
    """A paged KV cache, with room for `sequences` (16) of up to `length` (2,048) tokens.

    Logits are always those of the current weights. A sequence whose pages were written before a training
    step, or were taken for lack of room, is computed again when it is next extended.
    """

    def __init__(self, model: Model, *, sequences: int | None = None, length: int | None = None) -> None:
        self._native = _native.Cache(model._native, {"sequences": sequences, "length": length})

    def sequence(self) -> Sequence:
        """An empty one."""
        return Sequence(self._native.sequence())

    def extend(
        self, extensions: Iterable[tuple[Sequence, Ids]], *, logits: Literal["last", "all"] = "last"
    ) -> Array:
        """Appends any number of tokens to each sequence, and gives float32 logits [rows, vocabulary].

        "last" has a row for each sequence, and "all" a row for each new token. If this raises, every sequence
        has the tokens that it had.
        """
        if logits not in ("last", "all"):
            raise _native.InputError(f"logits is {logits!r}. Choose one of last, all.")
        pairs = []
        for sequence, ids in extensions:
            if not isinstance(sequence, Sequence):
                raise TypeError(f"an extension is a lathe.Sequence and its new ids, not {sequence!r}")
            pairs.append((sequence._native, ids))
        return self._native.extend(pairs, logits == "all")
