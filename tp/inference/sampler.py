"""What a method samples through. Every rank makes the same calls, each with the prompts that it has."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.inference.config import GenerationConfig
from tp.inference.engine import Engine, Weights, WeightSource, peers

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Request:
    ids: list[int]
    seed: int
    max_tokens: int | None = None
    """A limit of its own, besides those of the config."""
    adapter: Weights = "policy"
    temperature: float | None = None
    """These two replace the config's. The response's log-probs stay those of the config's temperature."""
    top_k: int | None = None


@dataclass(frozen=True)
class Response:
    ids: list[int]
    """As sampled, with the end token or the token that completed a stop string."""
    logprobs: list[float]
    """Of each id: after temperature, before top-p and top-k."""
    text: str
    truncated: bool


@dataclass(frozen=True)
class BatchUpdate:
    """What changes in an engine's batch before its next step. A key may be used again once its request has ended."""

    adds: dict[int, Request] = field(default_factory=dict)
    aborts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Future(Generic[_R]):
    """Work that was submitted. Every rank calls ``result`` once, in the same order, and waits there for its share."""

    result: Callable[[], list[_R]]


@dataclass(frozen=True)
class Sampler:
    """What a method may use, whether vLLM runs in its own ranks or in a separate pool."""

    policy: WeightSource
    tokenizer: ChatTokenizer
    config: GenerationConfig
    length: int
    clock: Clock

    overlaps = False
    """Whether submitted work goes on while the trainer works."""

    def submit(self, work: "Callable[[LocalSampler, Sequence[_T]], list[_R]]", items: Sequence[_T]) -> Future[_R]:
        """Runs ``work`` where the engines are, with weights that are no older than the trainer's are now.

        It gives a result for each item. It may be pickled, and may get other ranks' items as well as this one's.
        """
        raise NotImplementedError

    def generate(self, requests: Sequence[Request], *, validation: bool = False) -> list[Response]:
        """One response for each request, from the trainer's current weights."""
        return self.submit(partial(LocalSampler.generate, validation=validation), requests).result()

    def prompt(self, example: Example) -> list[int] | None:
        """A row's ids, or None where they leave no room for a response."""
        ids = self.tokenizer.prompt(example) if example.messages else []
        return ids if len(ids) < self.length else None

    def room(self, request: Request) -> int:
        """The most tokens that its response can have."""
        limits = (self.config.max_new_tokens, request.max_tokens)
        return min([self.length - len(request.ids), *filter(None, limits)])


@dataclass(frozen=True)
class LocalSampler(Sampler):
    """On a rank that has an engine."""

    engine: Engine
    between_steps: Callable[[], None] = lambda: None
    """Every rank of an engine calls it before each step. In a pool, new weights come in there."""
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def submit(self, work: "Callable[[LocalSampler, Sequence[_T]], list[_R]]", items: Sequence[_T]) -> Future[_R]:
        results = work(self, items)
        return Future(lambda: results)

    def keep(self, key: Hashable, opener: Callable[[], _T]) -> _T:
        """For what submitted work needs again and cannot carry, such as processes. They must end with this rank."""
        if key not in self._kept:
            self._kept[key] = opener()
        kept: _T = self._kept[key]
        return kept

    def generate(self, requests: Sequence[Request], *, validation: bool = False) -> list[Response]:
        with self.clock.phase("weights"):
            self.engine.ready(self.policy)
        with self.clock.phase("sample"):
            # The ranks of one engine must schedule alike, so each runs the requests of all.
            theirs = world.exchange(dict.fromkeys(peers(self.config.vllm_cfg.tensor_parallel_size), requests))
            core = self.engine.core
            finished = dict[str, Any]()
            for rank in sorted(theirs):
                for i, request in enumerate(theirs[rank]):
                    self._add(f"{rank}.{i}", request, validation)
            while core.has_unfinished_requests():
                self.clock.beat()
                self.between_steps()
                finished |= {output.request_id: output.outputs[0] for output in core.step() if output.finished}
            world.await_others(self.clock.beat)  # another engine's longest response may take an hour more
            return [self._response(finished[f"{world.rank()}.{i}"]) for i in range(len(requests))]

    @property
    def leader(self) -> int:
        """The rank that decides for this rank's engine."""
        return peers(self.config.vllm_cfg.tensor_parallel_size)[0]

    def serve(
        self, advance: Callable[[Mapping[int, Response]], BatchUpdate | None], *, validation: bool = False
    ) -> None:
        """Before each step, ``advance`` gets what has finished. It gives a `BatchUpdate`, or None to end.

        Only the leader calls it, and the engine's other ranks follow. So they schedule alike, whatever it waits for.
        """
        with self.clock.phase("weights"):
            self.engine.ready(self.policy)
        with self.clock.phase("sample"):
            core = self.engine.core
            leads = world.rank() == self.leader
            size = self.config.vllm_cfg.tensor_parallel_size
            finished: dict[int, Response] = {}
            while update := world.from_first(advance(finished) if leads else None, size):
                self.clock.beat()
                self.between_steps()
                if update.aborts:
                    core.abort_request([str(key) for key in update.aborts])
                for key, request in update.adds.items():
                    self._add(str(key), request, validation)
                outputs = core.step() if core.has_unfinished_requests() else []
                finished = {int(o.request_id): self._response(o.outputs[0]) for o in outputs if leads and o.finished}
            world.await_others(self.clock.beat)  # another engine's last episode may take an hour more

    def _add(self, name: str, request: Request, validation: bool) -> None:
        prompt = {"type": "token", "prompt_token_ids": request.ids}
        options = self._options(request, validation)
        lora = self.engine.lora(request.adapter)
        self.engine.core.add_request(name, prompt, options, lora_request=lora)

    def _options(self, request: Request, validation: bool) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        config = self.config
        temperature = config.val_temperature if validation else config.temperature
        temperature = temperature if request.temperature is None else request.temperature
        return SamplingParams(
            max_tokens=self.room(request),
            temperature=temperature / config.temperature,  # see Engine._temper
            top_p=config.top_p,
            top_k=(config.top_k if request.top_k is None else request.top_k) or 0,
            seed=request.seed % 2**63,
            stop=config.stop_strings,
            stop_token_ids=[*self.tokenizer.end_ids, *(config.stop_token_ids or ())],
            detokenize=bool(config.stop_strings),
            skip_special_tokens=False,
            logprobs=0,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _response(self, output: Any) -> Response:
        ids = list(output.token_ids)
        text = self.tokenizer.decode(ids)
        if isinstance(stop := output.stop_reason, str):
            text = "".join(text.partition(stop)[:2])  # its last token may reach past it
        return Response(ids, list(output.logprobs.logprobs)[: len(ids)], text, output.finish_reason == "length")
