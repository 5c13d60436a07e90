"""The GRPO work of both sides: a random model, its tokenizer, and random prompts."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.work import Task, Work

_SPECIAL = ["<pad>", "<user>", "<reply>", "<end>"]
_TEMPLATE = "{% for m in messages %}<user> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"


@dataclass(frozen=True)
class Size:
    config: dict[str, int]
    work: Work
    prompt_tokens: int
    stop_tokens: int
    """A random model picks all tokens about equally often. So with this many that end a response, the lengths are
    geometric: most are short, and a few reach the limit."""

    @property
    def stop_ids(self) -> list[int]:
        return list(range(len(_SPECIAL), len(_SPECIAL) + self.stop_tokens))


def _config(vocab: int, hidden: int, ffn: int, layers: int, heads: int, head_dim: int) -> dict[str, int]:
    widths = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": layers}
    return widths | {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": head_dim}


SIZES = {
    "cuda": Size(
        _config(151_936, 2048, 6144, 28, 16, 128),  # Qwen3-1.7B's
        Work("grpo", "grpo", batch=16, steps=3, repeats=1, samples=8, new_tokens=2048, length=2176),
        prompt_tokens=100,
        stop_tokens=256,
    ),
    "cpu": Size(
        _config(512, 128, 128, 2, 4, 64),
        Work("grpo", "grpo", batch=2, steps=3, repeats=1, samples=4, new_tokens=32, length=64),
        prompt_tokens=12,
        stop_tokens=24,
    ),
}


def prepared(scratch: Path, device: str) -> Task:
    """The first side to ask makes the files, and the second finds them."""
    size, model, rows = SIZES[device], scratch / "model", scratch / "prompts.jsonl"
    if not rows.exists():
        _save_model(model, size, device)
        _save_tokenizer(model, size.config["vocab_size"])
        draw, words = random.Random(0), range(len(_SPECIAL), size.config["vocab_size"])
        with rows.open("w") as file:
            for _ in range(size.work.steps * size.work.batch):
                text = " ".join(f"w{word}" for word in draw.choices(words, k=size.prompt_tokens))
                print(json.dumps({"prompt": [{"role": "user", "content": text}]}), file=file)
    return Task(size.work, str(model), str(rows), device)


def _save_model(folder: Path, size: Size, device: str) -> None:
    import torch
    from safetensors.torch import save_file

    from tp.models.shapes import read_shape
    from tp.models.shards import weight_map

    folder.mkdir(exist_ok=True)
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16", **size.config}
    config |= {"tie_word_embeddings": True, "max_position_embeddings": 40960, "rope_theta": 1e6}
    config |= {"eos_token_id": _SPECIAL.index("<end>"), "pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = {}
    for source in (source for weight in weight_map(read_shape(folder)) for source in weight.sources):
        values = torch.randn(source.shape, device=device) * 0.02 if len(source.shape) > 1 else torch.ones(source.shape)
        tensors[source.name] = values.to("cpu", torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _save_tokenizer(folder: Path, vocab: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), vocab))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _TEMPLATE}))
