"""Which commit of a model or a data set on Hugging Face a run takes."""

from contextlib import suppress
from dataclasses import replace

from tp.config.schema import Context, NotKnownYet, Section, setting
from tp.config.validation import sections

REVISION_PATTERN = r"^\w[\w-]*(?:[./]\w[\w-]*)*$"
_DEFAULT = "main"


class NamesModel(Section):
    model_name: str = setting(..., "A Hugging Face model id, or a folder with safetensors.", min_length=1, often=True)
    model_revision: str | None = setting(
        None, "The model's branch, tag or whole commit id on Hugging Face; null is main.", pattern=REVISION_PATTERN
    )


def with_revisions(context: Context, config: Section) -> Context:
    asked = []
    for _, section in sections(config):
        with suppress(NotKnownYet):
            if isinstance(section, NamesModel) and section.model_revision:
                asked.append((section.model_name, section.model_revision))
    return replace(context, _revisions=tuple(asked))


def model_key(name: str, context: Context) -> str:
    """For `Context._commits`."""
    return f"{name}@{dict(context._revisions).get(name, _DEFAULT)}"


def model_revision(name: str, context: Context) -> str:
    """The pinned commit or, before there is one, the revision that is asked for."""
    key = model_key(name, context)
    return dict(context._commits).get(key, key.rpartition("@")[2])
