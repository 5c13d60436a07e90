"""Where data comes from, and how it becomes tokens."""

from typing import Any

from tp.config.schema import Section, setting


class TokenizerConfig(Section):
    name: str | None = setting(None, "Model id or folder of the tokenizer; null is the model's own.")
    chat_template: str | None = setting(None, "A Jinja chat template, or its file; null is the tokenizer's own.")
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Arguments of the template: enable_thinking, say.")


class SourceConfig(Section):
    data_path: str | None = setting(None, "A file, folder or glob. It wins over dataset_name.", often=True)
    dataset_name: str | None = setting(None, "A Hugging Face data set.")


class DataConfig(Section):
    train: SourceConfig
    validation: SourceConfig | None = None
    shuffle: bool = setting(True, "Read the training rows in a new order in each epoch.")
