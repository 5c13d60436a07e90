"""What transformers needs in config.json to load a model with a scalar head."""

from typing import Any

from tp.data.chat_template import BLANK_REPLY, PROBE
from tp.data.tokens import ChatTokenizer

_USAGE = """
It is a reward model. It scores a whole conversation:

```python
model = AutoModelForSequenceClassification.from_pretrained(folder)
reward = model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits[0, 0]
```
"""
_WITHOUT_A_CLASS = """
It is a reward model, for tp's reward `reward_model`. transformers has no classifier of its type: there, multiply the
last token's last hidden state by `score.weight`.
"""


def usage(model_type: str) -> str:
    """For the model card."""
    return _USAGE if _class_for(model_type) else _WITHOUT_A_CLASS


def _class_for(model_type: str) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    return CLASSES.get(model_type)


def name_classifier(config: dict[str, Any], tokenizer: ChatTokenizer) -> None:
    if name := _class_for(config["model_type"]):
        config["architectures"] = [name]
    config |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    # transformers reads the last token that is not padding. The head was trained on the very last.
    last = tokenizer.whole(PROBE, [*PROBE.messages, BLANK_REPLY])[-1]
    section = config.get("text_config") or config
    section["pad_token_id"] = None if tokenizer.pad_id == last else tokenizer.pad_id
