"""The order in which memory and weights change hands. On a CPU sleeping frees nothing, so a mistake would not show."""

import pytest

from tests.support.jobs import grpo_config, make_job, run_method
from tp.errors import JobError

pytestmark = pytest.mark.slow


def calls_of_a_run(folder, config, refuse_reset=False):
    from megatron.core.distributed import DistributedDataParallel
    from vllm import LLM

    from tp.trainer import passes
    from tp.trainer.trainer import Trainer

    calls = []

    def note(owner, name, label):
        real = getattr(owner, name)

        def noted(self, *args, **kwargs):
            calls.append(label(*args, **kwargs) if callable(label) else label)
            return real(self, *args, **kwargs)

        setattr(owner, name, noted)

    note(LLM, "sleep", lambda level: f"sleep {level}")
    note(LLM, "wake_up", lambda tags=("the rest",): f"wake {tags[0]}")
    note(LLM, "collective_rpc", lambda method, **_: method)
    note(LLM, "reset_prefix_cache", "reset")
    note(Trainer, "__init__", "build trainer")
    note(passes, "measure", "train")
    note(DistributedDataParallel, "offload_grad_buffers", "free gradients")
    note(DistributedDataParallel, "restore_grad_buffers", "restore gradients")
    if refuse_reset:
        LLM.reset_prefix_cache = lambda self, **_: False
    run_method("grpo", folder, config)
    return calls


@pytest.mark.parametrize("lora", [False, True])
def test_each_side_gives_up_its_memory_before_the_other_takes_it(ranks, tiny_model, tmp_path, lora):
    changes = {
        "grpo": {"max_num_steps": 2, "val_period": 1, "val_at_end": False},
        "policy": {"lora_cfg": {"enabled": lora}},
    }
    (calls,) = ranks(1, calls_of_a_run, tmp_path / "run", grpo_config(tmp_path, tiny_model, **changes))
    sleep = "sleep 1" if lora else "sleep 2"
    first = ["free gradients", "wake weights", "reload_weights", "wake the rest", "reset"]
    wake = [call for call in first if not lora or call != "reload_weights"]  # only an adapter travels again
    train = [sleep, "restore gradients", "train"]
    # The second rollout follows a validation, so the engine is awake and has the weights.
    assert calls == ["build trainer", sleep, *first, *train, *wake, "reset", *train, *wake]


def test_a_prefix_cache_that_was_not_reset_ends_the_job(ranks, tiny_model, tmp_path):
    with pytest.raises(JobError, match="kept its prefix cache"):
        ranks(1, calls_of_a_run, tmp_path / "run", grpo_config(tmp_path, tiny_model), refuse_reset=True)


def selftest(folder, deaf):
    from vllm import LLM

    from tp.node.selftest import run

    if deaf:
        real, seen = LLM.collective_rpc, []
        LLM.collective_rpc = lambda *args, **kwargs: seen or seen.append(real(*args, **kwargs))
    run(make_job(None, folder, None))


def test_the_doctors_job_passes_and_notices_a_lost_update(ranks, tmp_path):
    from tp.runs.metrics import read_metrics

    ranks(2, selftest, tmp_path / "sound", deaf=False)
    (found,) = read_metrics(tmp_path / "sound")
    assert found["doctor/devices"] == 2 and found["doctor/logprob_gap_after_update"] < 1e-4
    with pytest.raises(JobError, match="log-probs differ by"):
        ranks(1, selftest, tmp_path / "deaf", deaf=True)


def compiled_on_a_cpu():
    import torch

    from tp.device import world

    torch._dynamo.config.disable, graphs = False, []  # as in a job, which imports torch before it knows its device
    world.start("cpu")
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    return len(graphs)


def test_nothing_is_compiled_on_a_cpu(ranks):
    assert ranks(1, compiled_on_a_cpu) == [0]
