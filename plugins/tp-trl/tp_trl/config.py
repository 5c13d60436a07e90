"""The keys that TRL's trainers share, under TRL's names."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from tp import Context, Finding, InputError, Section, setting
from tp.config.common import with_common_keys
from tp.data.config import TokenizerConfig
from tp.models import hub

_SET_BY_TP = (
    *("output_dir", "run_name", "use_cpu", "resume_from_checkpoint", "eval_strategy", "save_strategy"),
    *("save_only_model", "load_best_model_at_end", "shuffle_dataset", "chat_template_kwargs", "reward_weights"),
)


class TrainerConfig(Section):
    ours: ClassVar[set[str]] = {
        *("model_name_or_path", "tokenizer", "data", "rewards", "scoring", "extra"),
        *with_common_keys(Section, Section).model_fields,
        *("use_peft", "lora_r", "lora_alpha", "save_total_limit"),
    }
    """The keys that are not arguments of TRL's config."""

    model_name_or_path: str = setting(..., "A Hugging Face model id, or a model's folder.", min_length=1)
    tokenizer: TokenizerConfig = TokenizerConfig()
    learning_rate: float = setting(1e-6, "The peak learning rate.", gt=0, le=1, often=True)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = setting(
        "linear", "How the learning rate falls."
    )
    warmup_steps: int = setting(0, "Steps in which the learning rate rises from 0.", ge=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, "Gradients are scaled down to this norm; 0 turns that off.", ge=0)
    num_train_epochs: float = setting(1.0, "Passes over the data.", gt=0, often=True)
    max_steps: int = setting(-1, "Steps to take, whatever the epochs; -1 leaves it to them.", ge=-1, often=True)
    per_device_train_batch_size: int = setting(8, "Rows of one rank in one pass.", ge=1, often=True)
    per_device_eval_batch_size: int = setting(8, "The same, in validation.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Passes in one step.", ge=1, often=True)
    gradient_checkpointing: bool = setting(True, "Recompute activations, to save memory.")
    bf16: bool | None = setting(None, "Compute in bfloat16; null is true on GPUs and false on CPUs.")
    seed: int = setting(42, "Seeds the order of the rows, and sampling.", ge=0, lt=2**32)
    logging_steps: int = setting(1, "Steps between rows of metrics.", ge=1)
    eval_steps: int = setting(50, "Steps between validations. The last step is validated too.", ge=1)
    save_steps: int = setting(100, "Steps between checkpoints. The last step is saved too.", ge=1)
    save_total_limit: int | None = setting(3, "How many of the latest checkpoints to keep; null keeps all.", ge=1)
    use_peft: bool = setting(False, "Train a LoRA adapter on every linear layer, through peft.")
    lora_r: int = setting(16, "The adapter's rank.", ge=1, le=512)
    lora_alpha: int = setting(32, "Its output is scaled by lora_alpha / lora_r.", ge=1)
    extra: dict[str, Any] = setting({}, "Any other argument of TRL's config. These are checked only on the node.")

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self if name not in self.ours} | self.extra

    def check(self, context: Context) -> Iterable[Finding]:
        for name in self.extra:
            if name in type(self).model_fields:
                yield Finding(f"extra.{name}", f"is a key of its own; write {name} at the top level")
            elif name in _SET_BY_TP:
                yield Finding(f"extra.{name}", "tp sets this argument itself; remove it")
        if self.max_steps == 0:
            yield Finding("max_steps", "0 would train nothing; give a number of steps, or -1")
        try:
            folder = hub.local_folder(self.model_name_or_path, context)
        except InputError as error:
            yield Finding("model_name_or_path", str(error))
            return
        if folder and not (folder / "config.json").is_file():
            yield Finding("model_name_or_path", f"{folder} has no config.json; give the folder of a saved model")
        yield from self.tokenizer.check_model(self.model_name_or_path, context)

    def fetch(self, context: Context) -> None:
        hub.fetch_model(self.model_name_or_path, context)
        hub.fetch_tokenizer(self.tokenizer.name or self.model_name_or_path, context)
