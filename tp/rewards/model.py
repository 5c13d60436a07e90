"""The reward that is a model. The trainer computes it, in `tp.rl.reward_models`, and nothing else can."""

from tp.errors import InputError
from tp.extend.reward import Completion

MODEL_REWARD = "reward_model"
ONLY_IN_TRAINING = f"{MODEL_REWARD} runs only on the devices of a method such as tp/grpo or tp/ppo"


def refuse(completion: Completion, model_name: str) -> float:
    raise InputError(ONLY_IN_TRAINING)
