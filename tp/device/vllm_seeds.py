"""Makes a response that goes on after a pause draw the random numbers that it would have drawn without one.

vLLM 0.32.0's model runner for GPUs draws from a request's seed and the token's position, which is what that needs. Its
older runner, which a CPU has, keeps a generator for each request, and would draw the response's first numbers again.
"""

from typing import Any

import torch

from tp.data.order import draw

_BEGUN = "tp_begun"


class Seeds:
    def __init__(self, core: Any) -> None:
        config = core.vllm_config
        self._by_generator = not config.use_v2_model_runner
        self._on_cpu = config.device_config.device_type == "cpu"
        if self._by_generator and self._on_cpu:
            core.collective_rpc(lambda worker: _draw_by_position(worker.model_runner))

    def options(self, seed: int, begun: int) -> dict[str, Any]:
        """Arguments of `SamplingParams`, for a response that has that many tokens already."""
        if not (begun and self._by_generator):
            return {"seed": seed % 2**63}
        if self._on_cpu:
            return {"seed": seed % 2**63, "extra_args": {_BEGUN: begun}}
        return {"seed": draw(seed, begun) % 2**63}  # other numbers than without the pause, but never the same twice


class _Generator(torch.Generator):
    """The runner draws for a prompt that is only partly read too, and takes that back by a CUDA generator's calls."""

    seed_value: int
    drawn: int

    def go_to(self, position: int) -> None:
        self.manual_seed(self.seed_value)
        torch.randint(0, 2**31, (position,), generator=self)  # as the sampler does for each token

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_Generator":
        self.go_to(self.drawn)
        return self


def _draw_by_position(runner: Any) -> None:
    update_states = runner._update_states

    def with_generators(scheduled: Any) -> Any:
        result = update_states(scheduled)
        batch = runner.input_batch
        for row, generator in batch.generators.items():
            request = runner.requests[batch.req_ids[row]]
            position = (request.sampling_params.extra_args or {}).get(_BEGUN, 0) + len(request.output_token_ids)
            if not isinstance(generator, _Generator):
                generator = _Generator()
                generator.seed_value = request.sampling_params.seed
                generator.go_to(position)
                request.generator = batch.generators[row] = generator
            generator.drawn = position
        return result

    runner._update_states = with_generators
