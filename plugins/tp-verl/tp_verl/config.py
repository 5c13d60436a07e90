"""verl's main keys, under its own names. Where a default differs from verl's, it is what GRPO needs."""

import re
from collections.abc import Iterable
from typing import Literal

from tp import Context, Finding, InputError, Section, setting
from tp.config.changes import changed_in
from tp.models import hub
from tp_verl.data import check_rows, known_rows

_SET_BY_TP = ("trainer.nnodes", "trainer.n_gpus_per_node", "trainer.default_local_dir", "trainer.resume_mode")


class Data(Section):
    train_files: str = setting(..., "The training data: a file, folder or glob.", min_length=1)
    val_files: str | None = setting(None, "The validation data; null is no validation.", min_length=1)
    train_batch_size: int = setting(256, "Prompts in one step.", ge=1, often=True)
    max_prompt_length: int = setting(512, "Most tokens in a prompt.", ge=1, often=True)
    max_response_length: int = setting(512, "Most tokens in a response.", ge=1, often=True)
    filter_overlong_prompts: bool = setting(True, "Drop longer prompts, instead of failing on one.")
    shuffle: bool = setting(True, "Read the rows in a random order.")
    seed: int = setting(42, "Seeds that order.", ge=0, lt=2**32)

    def check(self, context: Context) -> Iterable[Finding]:
        for key in ("train_files", "val_files"):
            try:
                if path := getattr(self, key):
                    check_rows(path, context, self.train_batch_size if key == "train_files" else 1)
            except InputError as error:
                yield Finding(key, str(error))


class Model(Section):
    path: str = setting(..., "A Hugging Face model id, or a model's folder.", min_length=1)
    enable_gradient_checkpointing: bool = setting(True, "Recompute activations, to save memory.")
    use_remove_padding: bool = setting(True, "Pack sequences.")
    lora_rank: int = setting(0, "The rank of a LoRA adapter; 0 trains the whole model.", ge=0, le=512)
    lora_alpha: int = setting(16, "Its output is scaled by lora_alpha / lora_rank.", ge=1)

    def check(self, context: Context) -> Iterable[Finding]:
        try:
            if (folder := hub.local_folder(self.path, context)) and not (folder / "config.json").is_file():
                yield Finding("path", f"{folder} has no config.json; give the folder of a saved model")
        except InputError as error:
            yield Finding("path", str(error))

    def fetch(self, context: Context) -> None:
        hub.fetch_model(self.path, context)
        hub.fetch_tokenizer(self.path, context)


class Optimizer(Section):
    lr: float = setting(1e-6, "The learning rate.", gt=0, le=1, often=True)
    lr_warmup_steps_ratio: float = setting(0.0, "The share of the steps in which it rises from 0.", ge=0, le=1)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", ge=0)


class Sharding(Section):
    param_offload: bool = setting(False, "Keep the weights in RAM during sampling.")
    optimizer_offload: bool = setting(False, "Keep the optimizer's state there.")


class Actor(Section):
    optim: Optimizer = Optimizer()
    fsdp_config: Sharding = Sharding()
    ppo_mini_batch_size: int = setting(256, "Prompts in one update.", ge=1, often=True)
    ppo_micro_batch_size_per_gpu: int = setting(4, "Responses of one GPU in one pass.", ge=1, often=True)
    ppo_epochs: int = setting(1, "Passes over each step's responses.", ge=1)
    use_dynamic_bsz: bool = setting(False, "Size a pass by its tokens instead.")
    ppo_max_token_len_per_gpu: int = setting(16384, "Those tokens.", ge=1)
    clip_ratio_low: float = setting(0.2, "How far below 1 a ratio is clipped.", gt=0, lt=1)
    clip_ratio_high: float = setting(0.2, "How far above 1.", gt=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
    use_kl_loss: bool = setting(True, "Penalise the KL to the initial model in the loss.")
    kl_loss_coef: float = setting(0.001, "The weight of the KL loss.", ge=0, often=True)
    loss_agg_mode: Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"] = (
        setting("token-mean", "What the loss is divided by.")
    )


class Reference(Section):
    log_prob_micro_batch_size_per_gpu: int = setting(4, "Responses of one GPU in one pass without gradients.", ge=1)


class Rollout(Reference):
    name: Literal["vllm", "sglang"] = setting("vllm", "The engine that samples.")
    n: int = setting(8, "Responses for each prompt.", ge=2, often=True)
    temperature: float = setting(1.0, "The temperature of sampling.", gt=0)
    top_p: float = setting(1.0, "Samples from the likeliest tokens that make up this share.", gt=0, le=1)
    tensor_model_parallel_size: int = setting(1, "GPUs that share one engine.", ge=1)
    gpu_memory_utilization: float = setting(0.5, "The engine's share of a GPU's memory.", gt=0, lt=1)

    def check(self, context: Context) -> Iterable[Finding]:
        if context.devices and context.devices % self.tensor_model_parallel_size:
            yield Finding("tensor_model_parallel_size", f"does not divide the profile's {context.devices} devices")


class Workers(Section):
    model: Model
    actor: Actor = Actor()
    rollout: Rollout = Rollout()
    ref: Reference = Reference()


class Algorithm(Section):
    adv_estimator: Literal["grpo", "grpo_passk", "rloo"] = setting("grpo", "How rewards become advantages.")
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide an advantage by its group's deviation.")
    use_kl_in_reward: bool = setting(False, "Penalise the KL in the reward.")


class RewardFunction(Section):
    path: str | None = setting(None, "A Python file with a reward, as verl calls one; null is verl's own.")
    name: str = setting("compute_score", "The function in it.")

    def check(self, context: Context) -> Iterable[Finding]:
        if self.path and not context.locate(self.path).is_file():
            yield Finding("path", f"there is no file {self.path}; put it beside config.yaml")


class Rewards(Section):
    custom_reward_function: RewardFunction = RewardFunction()


class Trainer(Section):
    total_epochs: int | None = changed_in(
        "verl/grpo",
        "1.1",
        setting(None, "Passes over the data; null is 1, or as many as total_training_steps takes.", ge=1, often=True),
        before=1,
    )
    total_training_steps: int | None = setting(None, "The run ends after this many steps.", ge=1, often=True)
    test_freq: int = setting(10, "Steps between validations; -1 is never.", ge=-1)
    val_before_train: bool = setting(False, "Validate before the first step.")
    save_freq: int = setting(20, "Steps between checkpoints, with one at the last step; -1 saves none.", ge=-1)
    max_actor_ckpt_to_keep: int | None = setting(3, "How many of the latest to keep; null keeps all.", ge=1)


class VerlConfig(Section):
    data: Data
    actor_rollout_ref: Workers
    algorithm: Algorithm = Algorithm()
    reward: Rewards = Rewards()
    trainer: Trainer = Trainer()
    data_source: str = setting(
        "lighteval/MATH", r"For rows without a data_source: verl picks its reward by it. The default reads \boxed{}."
    )
    entrypoint: str = setting("verl.trainer.main_ppo", "The module that gets the overrides.", pattern=r"^\w+(\.\w+)*$")
    overrides: list[str] = setting([], "Any other key of verl's, as Hydra takes it. Only the node checks these.")

    def overridden(self, key: str, otherwise: int | None) -> int | None:
        """A count that tp must know too, also where ``overrides`` sets it."""
        for override in reversed(self.overrides):
            if found := re.fullmatch(rf"\+{{0,2}}{re.escape(key)}=(\d+|null)", override):
                return None if found[1] == "null" else int(found[1])
        return otherwise

    @property
    def steps(self) -> int | None:
        return self.overridden("trainer.total_training_steps", self.trainer.total_training_steps)

    @property
    def epochs(self) -> int:
        """verl ends at whichever limit comes first, and an epoch has at least one step."""
        return self.overridden("trainer.total_epochs", self.trainer.total_epochs) or self.steps or 1

    def _check_length(self, context: Context) -> Iterable[Finding]:
        """Where the epochs run out before the steps, verl ends without saving."""
        if not self.steps or self.epochs >= self.steps:
            return
        try:
            rows, are_all = known_rows(self.data.train_files, context)
        except InputError:
            return  # the check of the data says why
        batch = self.overridden("data.train_batch_size", None) or self.data.train_batch_size
        reached = self.epochs * (rows // batch)
        if reached < self.steps:
            ends = f"ends the run at step {reached}," if are_all else "may end the run"
            problem = f"{self.epochs} {ends} before total_training_steps ({self.steps}), and verl then does not save"
            yield Finding("trainer.total_epochs", f"{problem}; set it to null", warning=not are_all)

    def check(self, context: Context) -> Iterable[Finding]:
        yield from self._check_length(context)
        for index, override in enumerate(self.overrides):
            if not (form := re.match(r"~([\w.@/]+)|\+{0,2}([\w.@/]+)=", override)):
                yield Finding(f"overrides.{index}", "is not of the form key=value, or +key=value for a new key")
            elif (form[1] or form[2]) in _SET_BY_TP:
                yield Finding(f"overrides.{index}", "tp sets this key itself; remove it")
        actor, prompts = self.actor_rollout_ref.actor, self.data.train_batch_size
        key, group = "actor_rollout_ref.actor.ppo_mini_batch_size", self.actor_rollout_ref.rollout.n
        if prompts % actor.ppo_mini_batch_size:
            yield Finding(key, f"{actor.ppo_mini_batch_size} does not divide data.train_batch_size, {prompts}")
        elif context.devices and not actor.use_dynamic_bsz:
            step = context.devices * actor.ppo_micro_batch_size_per_gpu
            if actor.ppo_mini_batch_size * group % step:
                each = f"{context.devices} devices × ppo_micro_batch_size_per_gpu"
                yield Finding(key, f"times rollout.n must be a multiple of {step} ({each})")
