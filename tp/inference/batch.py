"""vLLM's continuous batch. A request can leave it half written, and go on later, also under other weights."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tp.data.tokens import ChatTokenizer
from tp.device import vllm_seeds
from tp.errors import JobError
from tp.inference.config import GenerationConfig
from tp.inference.engine import Engine, WeightSource
from tp.inference.request import Request, Response, Routes, floats, integers

NOTHING_YET = Response(integers(), floats(), "", truncated=False, paused=True)


@dataclass(frozen=True)
class Submission:
    request: Request
    room: int
    """The most tokens of the whole response."""
    validation: bool = False
    begun: Response = NOTHING_YET
    """What was sampled before a pause."""


@dataclass
class BatchUpdate:
    """What changes in an engine's batch. All ranks of the engine get the same, and so they schedule alike."""

    aborts: list[int] = field(default_factory=list)
    fresh: bool = False
    """Whether the prefix cache is emptied before the adds. What it holds decides the last bits of a log-prob."""
    adds: dict[int, Submission] = field(default_factory=dict)
    steps: int = 0
    """The most engine steps to take then."""
    last: bool = False
    """Whether the engine has nothing more to do in this rollout."""


class ContinuousBatch:
    def __init__(self, engine: Engine, tokenizer: ChatTokenizer, config: GenerationConfig, rank: int) -> None:
        """``rank`` is this one's in the whole job."""
        self._rank = rank
        self.engine = engine
        self._core = engine.core
        self._tokenizer = tokenizer
        self._config = config
        self._running: dict[int, tuple[Submission, str]] = {}
        """Each with vLLM's own name for it."""
        self._version = 0
        self._seeds = vllm_seeds.Seeds(self._core)
        settings = self._core.vllm_config
        self.most_tokens: int = settings.cache_config.kv_cache_size_tokens
        self.most_requests: int = settings.scheduler_config.max_num_seqs

    def ready(self, policy: WeightSource, version: int) -> None:
        """Takes the policy's current weights. No request may be running."""
        assert not self._running
        self.engine.ready(policy)
        self._version = version

    def change(self, update: BatchUpdate) -> None:
        if update.aborts:
            self._abort(update.aborts)
        if update.fresh and not self._running:
            self._core.reset_prefix_cache()
        for key, submission in update.adds.items():
            request = submission.request
            prompt = {"type": "token", "prompt_token_ids": [*request.ids, *submission.begun.ids]}
            lora = self.engine.lora(request.adapter)
            name = self._core.add_request(str(key), prompt, self._options(submission), lora_request=lora)
            self._running[key] = submission, name

    def __len__(self) -> int:
        return len(self._running)

    def step(self) -> dict[int, Response]:
        """Returns the responses that have ended."""
        ended = {int(output.request_id): output.outputs[0] for output in self._core.step() if output.finished}
        return {key: self._whole(self._running.pop(key)[0], output) for key, output in ended.items()}

    def so_far(self, key: int) -> Response:
        """vLLM gives the tokens of a running request only as a stream, which costs Python time at every step."""
        submission, name = self._running[key]
        state = self._core.output_processor.request_states[name]
        ids = state.detokenizer.output_token_ids
        return self._joined(submission, ids, state.logprobs_processor.logprobs, state.routed_experts_chunks)

    def length(self, key: int) -> int:
        """Of the response so far."""
        submission, name = self._running[key]
        state = self._core.output_processor.request_states[name]
        return len(submission.begun.ids) + int(state.detokenizer.num_output_tokens())

    def _abort(self, keys: Sequence[int]) -> None:
        self._core.abort_request([str(key) for key in keys])
        for key in keys:
            del self._running[key]
        if not self._running:  # on a GPU vLLM schedules one step ahead, and that step must end before the engine sleeps
            self._core.step()
            self._core.step()

    def _options(self, submission: Submission) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        config, request = self._config, submission.request
        begun = len(submission.begun.ids)
        temperature = config.val_temperature if submission.validation else config.temperature
        temperature = temperature if request.temperature is None else request.temperature
        return SamplingParams(
            max_tokens=submission.room - begun,
            temperature=temperature / config.temperature,  # see Engine._temper
            top_p=config.top_p,
            top_k=(config.top_k if request.top_k is None else request.top_k) or 0,
            stop=self._stops(request),
            stop_token_ids=[*self._tokenizer.end_ids, *(config.stop_token_ids or ())],
            detokenize=bool(self._stops(request)),
            skip_special_tokens=False,
            logprobs=0,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=self._first_route(submission),
            **self._seeds.options(request.seed, begun),
        )

    def _joined(self, submission: Submission, ids: Sequence[int], logprobs: Any, routes: list[Any]) -> Response:
        begun = submission.begun
        return Response(
            integers(begun.ids) + integers(ids),
            floats(begun.logprobs) + floats(logprobs.logprobs[: len(ids)]),
            text="",
            truncated=False,
            versions=integers(begun.versions) + integers([self._version]) * len(ids),
            paused=True,
            routes=self._routes(submission, len(ids), routes),
        )

    def _routes(self, submission: Submission, sampled: int, parts: list[Any]) -> Routes | None:
        begun = submission.begun
        if not self.engine.returns_routes or submission.validation:
            return None
        if not sampled:
            return begun.routes
        found = sum(len(part) for part in parts if part is not None)
        first = self._first_route(submission)
        wanted = len(submission.request.ids) + len(begun.ids) + sampled - 1 - first
        if found != wanted:
            raise JobError(f"vLLM gave the routes of {found} tokens for {wanted}; turn policy.router_replay off")
        if first and begun.routes is not None:
            parts = [begun.routes, *parts]
        return np.concatenate(parts).astype(np.int16)

    def _first_route(self, submission: Submission) -> int:
        """The first token whose routes are wanted. Under new weights that is all, since the new tokens rest on them."""
        request, begun = submission.request, submission.begun
        if submission.validation or (begun.ids and begun.versions[-1] == self._version):
            return len(request.ids) + len(begun.ids) - 1
        count, version = request.known_routes
        return min(count, len(request.ids) - 1) if version == self._version and not begun.ids else 0

    def _whole(self, submission: Submission, output: Any) -> Response:
        response = self._joined(submission, output.token_ids, output.logprobs, [output.routed_experts])
        text = self._tokenizer.decode(response.ids)
        stop = output.stop_reason if isinstance(output.stop_reason, str) else None
        stops = self._stops(submission.request)
        if submission.begun.ids and _first_stop(text, stops):
            response = self._up_to_its_stop(response, stops)
            text = self._tokenizer.decode(response.ids)
            stop = _first_stop(text, stops)
        if stop:
            text = "".join(text.partition(stop)[:2])  # its last token may reach past it
        truncated = output.finish_reason == "length" and not stop
        return replace(response, text=text, truncated=truncated, paused=False, rank=self._rank)

    def _up_to_its_stop(self, response: Response, stops: Sequence[str]) -> Response:
        """vLLM does not see a stop string that began before a pause."""

        def has_stopped(length: int) -> bool:
            return _first_stop(self._tokenizer.decode(response.ids[:length]), stops) is not None

        end = bisect_left(range(len(response.ids)), True, key=has_stopped)
        routes = response.routes
        return replace(
            response,
            ids=response.ids[:end],
            logprobs=response.logprobs[:end],
            versions=response.versions[:end],
            routes=None if routes is None else routes[: max(0, len(routes) - len(response.ids) + end)],
        )

    def _stops(self, request: Request) -> list[str]:
        return [*(self._config.stop_strings or ()), *request.stop]


def _first_stop(text: str, stops: Sequence[str]) -> str | None:
    return min((stop for stop in stops if stop in text), key=lambda stop: text.index(stop) + len(stop), default=None)
