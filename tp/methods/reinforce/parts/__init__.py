"""The built-in samplers, buffers, prompt templates and reward transformations, and their names in a config."""

from tp.extend.selfplay import Kind, SelfPlayComponent

_CLASSES: dict[Kind, dict[str, str]] = {
    "env_sampler": {"random": "tp.selfplay:BaseEnvSampler"},
    "model_sampler": {
        "mirror": f"{__name__}.samplers:Mirror",
        "fixed": f"{__name__}.samplers:Fixed",
        "asynchronous": f"{__name__}.samplers:Asynchronous",
        "win_rate": f"{__name__}.samplers:WinRate",
    },
    "action_sampler": {
        "default": "tp.selfplay:BaseActionSampler",
        "majority_voting": f"{__name__}.samplers:MajorityVoting",
    },
    "replay_buffer": {
        "step_buffer": f"{__name__}.buffers:StepBuffer",
        "episode_buffer": f"{__name__}.buffers:EpisodeBuffer",
    },
    "prompt_template": {
        "qwen3-zs": f"{__name__}.templates:Qwen3ZeroShot",
        "boxed": f"{__name__}.templates:Boxed",
        "plain": "tp.selfplay:BasePromptTemplate",
    },
    "final": {"role_advantage": f"{__name__}.transformations:RoleAdvantage"},
    "step": {
        "format_reward": f"{__name__}.transformations:FormatReward",
        "invalid_move_penalty": f"{__name__}.transformations:InvalidMovePenalty",
    },
    "sampling": {"normalize_by_env": f"{__name__}.transformations:NormalizeByEnv"},
}
COMPONENTS = [
    SelfPlayComponent(name=name, kind=kind, factory=path)
    for kind, paths in _CLASSES.items()
    for name, path in paths.items()
]
