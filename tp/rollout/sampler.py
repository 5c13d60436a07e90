"""The handle that a method samples through. Every rank makes the same calls, each with the prompts that it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.rollout.config import GenerationConfig
from tp.rollout.engine import Engine, Policy, peers


@dataclass(frozen=True)
class Request:
    ids: list[int]
    seed: int


@dataclass(frozen=True)
class Response:
    ids: list[int]
    """As sampled, with the end token or the token that completed a stop string."""
    logprobs: list[float]
    """Of each id: after temperature, before top-p and top-k."""
    text: str
    truncated: bool


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    policy: Policy
    tokenizer: ChatTokenizer
    config: GenerationConfig
    length: int
    clock: Clock

    def generate(self, requests: Sequence[Request], *, validation: bool = False) -> list[Response]:
        """One response for each request, from the trainer's current weights."""
        with self.clock.phase("weights"):
            self.engine.ready(self.policy)
        with self.clock.phase("sample"):
            # The ranks of one engine must schedule alike, so each runs the requests of all.
            theirs = world.exchange(dict.fromkeys(peers(self.config.vllm_cfg.tensor_parallel_size), requests))
            core, finished = self.engine.core, {}
            for rank in sorted(theirs):
                for i, request in enumerate(theirs[rank]):
                    prompt = {"type": "token", "prompt_token_ids": request.ids}
                    options = self._options(request, validation)
                    core.add_request(f"{rank}.{i}", prompt, options, lora_request=self.engine.lora)
            while core.has_unfinished_requests():
                self.clock.beat()
                finished |= {output.request_id: output.outputs[0] for output in core.step() if output.finished}
            return [self._response(finished[f"{world.rank()}.{i}"]) for i in range(len(requests))]

    def _options(self, request: Request, validation: bool) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        config, room = self.config, self.length - len(request.ids)
        return SamplingParams(
            max_tokens=min(config.max_new_tokens or room, room),
            temperature=config.val_temperature / config.temperature if validation else 1.0,  # see Engine._temper
            top_p=config.top_p,
            top_k=config.top_k or 0,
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
