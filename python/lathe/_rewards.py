"""Calls reward functions as TRL's GRPOTrainer does."""

import functools
import inspect
import json
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeAlias

from lathe._time_limit import OutOfTime, call_within, result_within

if TYPE_CHECKING:
    import asyncio

Rewards: TypeAlias = Iterable[SupportsFloat | None]
RewardFunction: TypeAlias = Callable[..., Rewards | Awaitable[Rewards]]
# A row as JSON, and the text and the ids of an answer to it.
NativeSample: TypeAlias = tuple[str, str, list[int]]
NativeResult: TypeAlias = tuple[list[float | None], dict[str, float], list[dict[str, str]]]


@dataclass(frozen=True)
class TrainerState:
    global_step: int  # steps that are done
    max_steps: int


def name_of(function: RewardFunction) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def is_async(function: RewardFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def columns_of(samples: list[NativeSample]) -> dict[str, Any]:
    rows = [json.loads(row) for row, _, _ in samples]
    columns = {
        key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)
    }
    prompts = columns.pop("prompt")
    columns.pop("completion", None)
    completions = [
        [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
        for prompt, (_, text, _) in zip(prompts, samples, strict=True)
    ]
    return columns | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [s[2] for s in samples],
    }


class RewardRunner:
    """The engine calls it with each function's index in turn. The async functions run at the same time."""

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self.functions = functions
        self.failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started: dict[int, Future[Rewards]] = {}
        self._keywords: dict[str, Any] = {}
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._notes: dict[str, list[object]] = defaultdict(list)

    def __call__(
        self, index: int, samples: list[NativeSample], done: int, steps: int, timeout: float
    ) -> NativeResult | str:
        """A string says what went wrong."""
        try:
            if index == 0:
                self._begin(samples, TrainerState(done, steps))
            rewards = self._rewards_of(index, timeout)
            if not isinstance(rewards, Iterable):
                return f"it returned {rewards!r}, and not a list with a reward for each completion"
            values = [None if reward is None else float(reward) for reward in rewards]
            notes = [
                {name: str(column[i]) for name, column in self._notes.items() if i < len(column)}
                for i in range(len(samples))
            ]
            return values, {name: fmean(logged) for name, logged in self._metrics.items()}, notes
        except OutOfTime as error:
            self.failure = TimeoutError().with_traceback(error.__traceback__)  # shows where it hung
            return f"it gave no answer within {timeout:g} s, which is the reward_timeout"
        except BaseException as error:
            self.failure = error
            return traceback.format_exception_only(error)[-1].strip()

    def close(self) -> None:
        for future in self._started.values():
            future.cancel()
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _begin(self, samples: list[NativeSample], state: TrainerState) -> None:
        self._metrics.clear()
        self._notes.clear()
        self._keywords = columns_of(samples) | {
            "trainer_state": state,
            "log_metric": lambda name, value: self._metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: self._notes[str(column)].extend(values),
        }
        self._started = {i: self._start(f) for i, f in enumerate(self.functions) if is_async(f)}

    def _rewards_of(self, index: int, timeout: float) -> Rewards:
        if index not in self._started:
            rewards = call_within(timeout, lambda: self.functions[index](**self._keywords))
            if not isinstance(rewards, Awaitable):
                return rewards
            self._started[index] = self._start(lambda **_: rewards)
        return result_within(timeout, self._started[index])

    def _start(self, function: Callable[..., Any]) -> Future[Rewards]:
        """On one loop for the whole run, so that clients can keep their connections."""
        import asyncio  # late, as it takes longer than the rest of the package

        def serve(loop: asyncio.AbstractEventLoop) -> None:
            loop.run_forever()
            loop.run_until_complete(asyncio.sleep(0))  # lets cancelled tasks end
            loop.close()

        async def call() -> Any:
            return await function(**self._keywords)

        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=serve, args=[self._loop], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(call(), self._loop)
