"""What transformers needs in config.json to load a model with a scalar head."""

from typing import Any

from tp.data.chat_template import BLANK_REPLY, PROBE
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError

USAGE = """
It is a reward model. It scores a whole conversation:

```python
model = AutoModelForSequenceClassification.from_pretrained(folder)
reward = model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits[0, 0]
```
"""


def name_classifier(config: dict[str, Any], tokenizer: ChatTokenizer) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    kind = config["model_type"]
    if kind not in CLASSES:
        raise InputError(f"transformers has no classifier of the type {kind}, so it could not load this export")
    config |= {"architectures": [CLASSES[kind]], "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    # transformers reads the last token that is not padding. The head was trained on the very last.
    last = tokenizer.whole(PROBE, [*PROBE.messages, BLANK_REPLY])[-1]
    section = config.get("text_config") or config
    section["pad_token_id"] = None if tokenizer.pad_id == last else tokenizer.pad_id
