"""Fits one of TRL's trainers into a run: its metrics, its checkpoints, and stopping when asked."""

import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset, disable_progress_bars
from transformers import AutoTokenizer, TrainerCallback

from tp import InputError, Job
from tp.data.splits import open_data
from tp.errors import Interrupted, suggest
from tp.models import hub
from tp.runs.checkpoints import Checkpoints


class Session:
    def __init__(self, job: Job, config_class: type, **own: Any) -> None:
        self.job, config = job, job.config
        known = [field.name for field in fields(config_class)]
        if unknown := next((name for name in config.extra if name not in known), None):
            raise InputError(
                f"extra.{unknown} is no argument of TRL's {config_class.__name__}; {suggest(unknown, known)}"
            )
        self._model = _initial_model(job)
        self.data = open_data(config.data, job.context, seed=config.seed)
        on_cpu = job.device == "cpu"
        defaults = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": not on_cpu}
        defaults |= {"ddp_backend": "gloo"} if on_cpu and job.world_size > 1 else {}
        own |= {
            "output_dir": str(job.dir / "trl"),
            "run_name": job.dir.name,
            "use_cpu": on_cpu,
            "bf16": not (on_cpu or config.extra.get("fp16")) if config.bf16 is None else config.bf16,
            "eval_strategy": "steps" if self.data.validation else "no",
        }
        try:
            self.arguments = config_class(**defaults | config.arguments() | own)
        except ValueError as error:
            raise InputError(f"TRL refuses the config: {' '.join(str(error).split())}") from None
        folder = hub.fetch_tokenizer(config.tokenizer.name or config.model_name_or_path, job.context)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.tokenizer.chat_template = config.tokenizer.template_text(job.context) or self.tokenizer.chat_template
        self._reporter = _Reporter(job)
        disable_progress_bars()

    def trainer(self, trainer_class: type, train: Dataset, validation: Dataset | None, **more: Any) -> Any:
        config = self.job.config
        if config.use_peft:
            from peft import LoraConfig

            adapter = {"r": config.lora_r, "lora_alpha": config.lora_alpha, "target_modules": "all-linear"}
            more["peft_config"] = LoraConfig(task_type="CAUSAL_LM", **adapter)
        return trainer_class(
            model=str(self._model),
            args=self.arguments,
            train_dataset=train,
            eval_dataset=validation,
            processing_class=self.tokenizer,
            callbacks=[self._reporter],
            **more,
        )

    def train(self, trainer: Any) -> None:
        job = self.job
        latest = gather_object([Checkpoints(job.dir).newest_sound() if job.rank == 0 else None])[0]
        job.rewind(latest.step if latest else -1)
        trainer.train(resume_from_checkpoint=str(latest.path) if latest else None)
        PartialState().wait_for_everyone()
        if self._reporter.stopped:
            raise Interrupted


def _initial_model(job: Job) -> Path:
    if job.init_from is None:
        return hub.fetch_model(job.config.model_name_or_path, job.context)
    if not (job.init_from / "config.json").exists():
        raise InputError("--init-from: TRL can start only from a whole model of its own; export it, and use --model")
    return job.init_from


class _Reporter(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._checkpoints = Checkpoints(job.dir)
        self._began = 0.0
        self._latest: dict[str, float] = {}
        self.stopped = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._job.plan_steps(state.max_steps)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._job.beat()

    on_prediction_step = on_substep_end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._latest = {"perf/step_s": time.monotonic() - self._began}
        last = state.global_step >= state.max_steps
        self.stopped = any(gather_object([self._job.stop_requested()])) and not last
        if last or self.stopped:
            control.should_log = control.should_save = control.should_training_stop = True
            control.should_evaluate |= last and args.eval_strategy != "no"

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:
            return  # the summary of the whole run
        validating = any(name.startswith("eval_") for name in logs)
        for name, value in logs.items():
            if isinstance(value, int | float) and name.startswith("eval_") == validating:
                short = name.removeprefix("eval_").replace("learning_rate", "lr")
                self._latest[f"{'val' if validating else 'train'}/{short}"] = value
        self._job.log(state.global_step, self._latest)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """It becomes one of the run's checkpoints only once every rank has written its part."""
        PartialState().wait_for_everyone()
        if self._job.rank == 0:
            step, checkpoints = state.global_step, self._checkpoints
            checkpoints.folder.mkdir(exist_ok=True)
            checkpoints.clear_drafts()
            Path(args.output_dir, f"checkpoint-{step}").rename(checkpoints.draft(step))
            checkpoints.publish(step, self._latest, {"framework": "trl"})
            if keep := self._job.config.save_total_limit:
                checkpoints.prune(keep)
        PartialState().wait_for_everyone()
