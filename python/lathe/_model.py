import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Unpack

from lathe import _native
from lathe._types import Ids, Loading, Sampling, StrPath


@dataclass(frozen=True)
class Sample:
    """A row of `lathe generate --json`."""

    index: int  # of its prompt
    sample: int  # among that prompt's samples
    prompt_ids: list[int]
    ids: list[int]  # as sampled, a stop token included
    text: str  # without the stop token or stop string
    logprobs: list[float]  # one for each id
    finish_reason: str  # "stop" or "length"


class Model:
    """Weights on a device, and their tokenizer. Threads may share one: their calls run one at a time."""

    def __init__(self, name: StrPath = "", **options: Unpack[Loading]) -> None:
        """`name` is a folder, a GGUF file or a hub name. It may be left out if `adapter` names its base."""
        self._native = _native.Model(os.fspath(name), options)

    @property
    def vocabulary(self) -> int:
        return self._native.vocabulary()

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """`add_special` adds what the tokenizer puts around a text, such as BOS."""
        return self._native.encode(text, add_special)

    def encode_chat(self, messages: Iterable[Mapping[str, str]]) -> list[int]:
        """The messages in the model's chat template, up to where the assistant's answer begins."""
        turns = []
        for number, message in enumerate(messages):
            if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
                raise _native.InputError(f"message {number} must hold a role and a content, and no more.")
            turns.append((message["role"], message["content"]))
        return self._native.encode_chat(turns)

    def decode(self, ids: Ids) -> str:
        return self._native.decode(ids)

    def generate(
        self,
        prompts: str | Iterable[str | Ids],
        *,
        system: str | None = None,
        raw: bool = False,
        **options: Unpack[Sampling],
    ) -> list[Sample]:
        """The `n` samples of the first prompt, then those of the second, and so on.

        If the model has a chat template, a text is a user's message, after the `system` message if there is
        one. With `raw`, it is continued as plain text. Ids are continued as they are.
        The same `seed` gives the same samples, so a loop needs a new one each time.
        """
        ids = [self._prompt_ids(row, system, raw) for row in _listed(prompts)]
        return [Sample(*fields) for fields in self._native.generate(ids, options)]

    def score(self, sequences: str | Iterable[str | Ids]) -> list[list[float]]:
        """For each text or list of ids, the log-probability of each token after the first."""
        ids = [self.encode(row) if isinstance(row, str) else row for row in _listed(sequences)]
        return self._native.score(ids)

    def _prompt_ids(self, prompt: str | Ids, system: str | None, raw: bool) -> Ids:
        if system and (raw or not isinstance(prompt, str)):
            raise _native.InputError("system goes with the chat template, so not with raw or with token ids.")
        if not isinstance(prompt, str):
            return prompt
        if system:
            return self._native.encode_chat([("system", system), ("user", prompt)])
        return self.encode(prompt) if raw else self._native.encode_prompt(prompt)


def _listed(rows: str | Iterable[str | Ids]) -> Iterable[str | Ids]:
    return [rows] if isinstance(rows, str) else rows
