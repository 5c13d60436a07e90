"""Has vLLM return the experts that it chose for each token, for router replay.

vLLM 0.32.0 does that only with its V2 model runner, which a CPU does not use. There tp reads vLLM's own record of each
step, and takes the place of the scheduler's connector. From the scheduler on, both devices run the same code.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def engine_options(kind: str) -> dict[str, Any]:
    """vLLM keeps the routes beside its prefix cache. On a CPU nothing keeps those of a cached prefix."""
    if kind == "cuda":
        return {"enable_return_routed_experts": True, "enable_prefix_caching": True}
    return {"enable_prefix_caching": False, "async_scheduling": False}


def start(kind: str, engine: Any) -> None:
    """``engine`` is an `LLMEngine` that runs in this process."""
    if kind == "cpu":
        core = engine.engine_core.engine_core
        core.scheduler.aux_output_connector = _Connector(core.model_executor.driver_worker.worker)


class _Connector:
    def __init__(self, worker: Any) -> None:
        from vllm.model_executor.layers.fused_moe import routed_experts_capturer as capturing

        self._runner = worker.model_runner
        config = worker.vllm_config
        self._capturer = capturing.RoutedExpertsCapturer(config.scheduler_config.max_num_batched_tokens, config)
        capturing.bind_routed_experts_capturer(self._runner.get_model(), self._capturer)
        self._routes: dict[str, list[NDArray[Any]]] = {}
        """For each request, a row for each token that has been computed."""
        self._execute = worker.execute_model
        worker.execute_model = self._step

    def _step(self, scheduled: Any) -> Any:
        output = self._execute(scheduled)
        if scheduled.total_num_scheduled_tokens:
            rows = self._capturer.snapshot_routing_data(scheduled.total_num_scheduled_tokens).numpy()
            batch = self._runner.input_batch
            for name, computed in zip(batch.req_ids, batch.num_computed_tokens_cpu, strict=False):
                own, rows = np.split(rows, [scheduled.num_scheduled_tokens[name]])
                self._routes.setdefault(name, [])[computed:] = own
        return output

    def take_output(self, request: Any, _: Any) -> NDArray[Any]:
        """With its first token a request gets its prompt's rows, and with each later one the row before that."""
        end = request.num_tokens - 1
        start = request.sampling_params.routed_experts_prompt_start if request.num_output_tokens == 1 else end - 1
        return np.stack(self._routes[request.request_id][start:end])

    def request_finished(self, request: Any) -> None:
        self._routes.pop(request.request_id, None)

    def build_connector_meta(self, *_: Any) -> None:
        """The worker is in this process, and needs none."""

    def reset(self) -> None:
        """No routes outlive their request."""
