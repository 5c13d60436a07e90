"""verl's main_ppo up to where it needs a GPU: its real config and checks, and its real logger on the job's Ray."""

import json
import os
import sys
from pathlib import Path

import hydra
import psutil
import ray
import verl
from omegaconf import OmegaConf
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.single_controller.ray.base import ResourcePoolManager
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.reward_score import default_compute_score
from verl.utils.tokenizer import hf_tokenizer
from verl.utils.tracking import Tracking


@ray.remote
def look():
    return os.environ["SLURMD_NODENAME"], os.getpid(), os.environ["VERL_FILE_LOGGER_PATH"]


@hydra.main(
    config_path=str(Path(verl.__file__).parent / "trainer/config"), config_name="ppo_trainer", version_base=None
)
def main(config):
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
    data = RLHFDataset(config.data.train_files, hf_tokenizer(config.actor_rollout_ref.model.path), config.data)
    row = data[3]
    reward = default_compute_score(row["data_source"], r"\boxed{1}", row["reward_model"]["ground_truth"])

    ray.init()
    # What TransferQueue's controller and storage, and verl's workers, hold for the whole run.
    storage = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    held = [placement_group([{"CPU": 1}] * (1 + storage), strategy="SPREAD")]
    workers = [{"CPU": ResourcePoolManager.max_colocate_count}] * config.trainer.n_gpus_per_node
    held += [placement_group(workers, strategy="STRICT_PACK") for _ in range(config.trainer.nnodes)]
    assert all(group.wait(120) for group in held), ray.available_resources()
    for group in held:
        ray.util.remove_placement_group(group)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
    seen = {
        "nodes": ray.get([look.options(scheduling_strategy=place).remote() for place in places]),
        "config": OmegaConf.to_container(config, resolve=True),
        "rows": len(data),
        "token": len(os.environ["RAY_AUTH_TOKEN"]),
        "processes": [" ".join(one.cmdline()) for one in psutil.Process().parent().parent().children(recursive=True)],
    }
    folder = Path(config.trainer.default_local_dir)
    (folder / "seen.json").write_text(json.dumps(seen))
    logger = Tracking(config.trainer.project_name, config.trainer.experiment_name, config.trainer.logger)
    logger.log({"actor/pg_loss": 0.5, "critic/rewards/mean": reward}, step=1)
    logger.log({"actor/pg_loss": 0.25, "val-core/a/acc/mean@1": 1.0, "val-core/b/acc/mean@1": 0.5}, step=2)
    (folder / "global_step_2").mkdir()
    (folder / "global_step_2/data.pt").write_text("position")
    (folder / "latest_checkpointed_iteration.txt").write_text("2")


if __name__ == "__main__":
    sys.exit(main())
