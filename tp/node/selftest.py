"""The job of `tp doctor --profile`: proves the devices, the network and both engines on a tiny random model."""

import tempfile
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.errors import JobError
from tp.inference.config import GenerationConfig, VllmConfig
from tp.inference.engine import Engine, EngineSetup
from tp.models.shapes import read_shape
from tp.node.checks import check_node
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample
from tp.trainer.config import PolicyConfig
from tp.trainer.stored import Safetensors
from tp.trainer.trainer import Setup, Trainer

_GAP = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_PROMPT = list(range(5, 45))


def run(job: Job) -> None:
    job.beat()
    check_node(job, torch.version.cuda)
    device = world.start(job.device)
    found = {"doctor/devices": float(world.size()), "doctor/all_reduce_gib_per_s": _all_reduce(device)}
    with tempfile.TemporaryDirectory() as folder:
        found |= _engines(_tiny_model(Path(folder)), device, Clock(job.beat))
    job.log(1, found)
    limit = _GAP[world.precision("auto", device)]
    for gap in (found["doctor/logprob_gap"], found["doctor/logprob_gap_after_update"]):
        if not gap <= limit:  # weights that never arrived can give NaN
            raise JobError(f"vLLM's and the trainer's log-probs differ by {gap:.2g}, over {limit}; do not train here")
    if found["doctor/logprob_change"] < 4 * limit:
        raise JobError("the update hardly changed the model, so this test cannot show that vLLM received it")
    if device.type == "cuda" and found["doctor/sleep_frees_gib"] <= 0:
        raise JobError("vLLM freed no GPU memory when it slept, so the trainer would not fit beside it")


def _all_reduce(device: torch.device) -> float:
    values = torch.ones(1 << 24, device=device)
    dist.all_reduce(values)  # the first one connects the ranks
    if not bool((values == world.size()).all()):
        raise JobError(f"an all-reduce over {world.size()} ranks gave a wrong sum; check the network's settings")
    start = perf_counter()
    dist.all_reduce(values)
    float(values[0])
    return values.nbytes / 2**30 / max(world.gather(perf_counter() - start))


def _tiny_model(folder: Path) -> Path:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    torch.manual_seed(0)
    config = Qwen3Config(architectures=["Qwen3ForCausalLM"], num_attention_heads=4, num_key_value_heads=2, **sizes)
    config.to_json_file(folder / "config.json")  # save_pretrained would write on the first rank only
    save_file(Qwen3ForCausalLM(config).state_dict(), folder / "model.safetensors")
    return folder


def _engines(folder: Path, device: torch.device, clock: Clock) -> dict[str, float]:
    shape = read_shape(folder)
    colocation = Colocation()
    dtype = world.precision("auto", device)
    ranks = 2 if world.size() % 2 == 0 else 1  # above 1, vLLM also starts its all-reduce
    generation = GenerationConfig(vllm_cfg=VllmConfig(tensor_parallel_size=ranks))
    setup = EngineSetup(
        model=folder, tokenizer=None, shape=shape, generation=generation, length=128, device=device, dtype=dtype
    )
    engine = Engine(setup, colocation)
    policy = PolicyConfig.model_validate({"model_name": str(folder), "optimizer": {"kwargs": {"lr": 2e-3}}})
    weights = Safetensors(folder)
    trainer = Trainer(
        Setup(policy=policy, shape=shape, weights=weights, device=device, colocation=colocation, clock=clock)
    )

    def sample() -> list[Sample]:
        from vllm import SamplingParams

        engine.ready(trainer)
        for i in range(4):
            options = SamplingParams(max_tokens=16, ignore_eos=True, seed=i, logprobs=0, flat_logprobs=True)
            engine.core.add_request(str(i), {"type": "token", "prompt_token_ids": _PROMPT}, options)
        done = []
        while engine.core.has_unfinished_requests():
            done += [output.outputs[0] for output in engine.core.step() if output.finished]
        trained = [False] * len(_PROMPT) + [True] * 16
        return [Sample([*_PROMPT, *one.token_ids], trained, {"sampled": one.logprobs.logprobs}) for one in done]

    loss = Loss(lambda batch: (-batch.logprobs, {"gap": (batch.logprobs - batch["sampled"]).abs()}))
    first = sample()
    awake = _free_gib(device)
    gap = trainer.step([first], loss)["gap"]
    freed = _free_gib(device) - awake
    return {
        "doctor/vllm_tp": float(ranks),
        "doctor/logprob_gap": gap,
        "doctor/logprob_change": trainer.evaluate([first], loss)["gap"],
        "doctor/logprob_gap_after_update": trainer.evaluate([sample()], loss)["gap"],
    } | ({"doctor/sleep_frees_gib": min(world.gather(freed))} if device.type == "cuda" else {})


def _free_gib(device: torch.device) -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 if device.type == "cuda" else 0.0
