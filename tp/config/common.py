"""The keys that every method has."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field, create_model

from tp.config.schema import Section, setting

_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class ClusterConfig(Section):
    num_nodes: int | None = setting(None, "Nodes in the job. Only the profile sets it.", ge=1)
    gpus_per_node: int | None = setting(None, "Devices on each node. Only the profile sets it.", ge=1)
    env_vars: dict[_Variable, str] = setting(
        {},
        "Environment variables of the ranks, such as NCCL's. The profile's env wins.",
        also=["policy.megatron_cfg.env_vars"],
    )


class PoolUser(Section):
    """The root of a config whose method may sample on a separate rollout pool."""

    def takes_pool(self) -> bool:
        return False

    def trainer_devices(self) -> int | None:
        """Where the config gives the trainer a number of devices, the profile's others are a pool."""
        return None


@cache
def with_common_keys(schema: type[Section], logger: type[Section]) -> type[Section]:
    common: dict[str, Any] = {
        "project": (str | None, setting(None, "The name that groups runs; null is the lab's.", min_length=1)),
        "cluster": (ClusterConfig, ClusterConfig()),
        "logger": (logger, logger()),
    }
    missing = {name: field for name, field in common.items() if name not in schema.model_fields}
    return create_model(schema.__name__, __base__=schema, __module__=schema.__module__, **missing)
