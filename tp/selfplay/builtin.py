"""The names of the built-in components."""

from tp.extend.selfplay import Kind, SelfPlayComponent

_CLASSES: dict[Kind, dict[str, str]] = {
    "env_sampler": {"random": "base:BaseEnvSampler"},
    "model_sampler": {
        "mirror": "samplers:Mirror",
        "fixed": "samplers:Fixed",
        "asynchronous": "samplers:Asynchronous",
        "win_rate": "samplers:WinRate",
    },
    "action_sampler": {"default": "base:BaseActionSampler", "majority_voting": "samplers:MajorityVoting"},
    "replay_buffer": {"step_buffer": "buffers:StepBuffer", "episode_buffer": "buffers:EpisodeBuffer"},
    "prompt_template": {
        "qwen3-zs": "templates:Qwen3ZeroShot",
        "boxed": "templates:Boxed",
        "plain": "base:BasePromptTemplate",
    },
    "final": {"role_advantage": "transformations:RoleAdvantage"},
    "step": {
        "format_reward": "transformations:FormatReward",
        "invalid_move_penalty": "transformations:InvalidMovePenalty",
    },
    "sampling": {"normalize_by_env": "transformations:NormalizeByEnv"},
}
COMPONENTS = [
    SelfPlayComponent(name=name, kind=kind, factory=f"tp.selfplay.{path}")
    for kind, paths in _CLASSES.items()
    for name, path in paths.items()
]
