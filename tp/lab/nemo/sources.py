"""The data. NeMo-RL names a class of its own for each data set, where tp names a file or a Hugging Face id."""

import re
from collections.abc import Collection
from typing import Any

from tp.config.reader import read_text
from tp.lab.nemo.draft import Draft, Dropped

_MATH = {"dataset_name": "nvidia/OpenMathInstruct-2", "split": "train_1M", "input_key": "problem"}
_PROBLEMS = {"split": "train", "input_key": "problem", "output_key": "answer"}
_BUILT_IN: dict[str, dict[str, str]] = {
    "openmathinstruct2": _MATH | {"output_key": "expected_answer"},
    "deepscaler": {"dataset_name": "agentica-org/DeepScaleR-Preview-Dataset", **_PROBLEMS},
    "aime2024": {"dataset_name": "HuggingFaceH4/aime_2024", **_PROBLEMS},
    "dapomath17k": {"dataset_name": "BytedTsinghua-SIA/DAPO-Math-17k", "split": "train"},
    "dapomathaime2024": {"dataset_name": "BytedTsinghua-SIA/AIME-2024", "split": "train"},
    "squad": {
        "dataset_name": "rajpurkar/squad",
        "system_key": "context",
        "input_key": "question",
        "output_key": "answers.text.0",
    },
    "gsm8k": {"dataset_name": "openai/gsm8k", "subset": "main"},
    "tulu3sftmixture": {"dataset_name": "allenai/tulu-3-sft-mixture", "split": "train"},
    "tulu3preference": {"dataset_name": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"},
}
# NeMo-RL's code reshapes the rows of these.
_RESHAPED = {"helpsteer3": "nvidia/HelpSteer3", "openassistant": "OpenAssistant/oasst1"}
_FILE_READERS = ("responsedataset", "openaiformat", "preferencedataset", "binarypreferencedataset")
_OLD_FORM = {
    "train_data_path": "train.data_path",
    "val_data_path": "validation.data_path",
    "train_split": "train.split",
    "val_split": "validation.split",
    "split": "train.split",
    "seed": "train.seed",
}
_OLD_VALIDATION = {"deepscaler": "AIME2024", "dapomath17k": "DAPOMathAIME2024", "squad": "squad"}
_TEXTS = {"prompt_file": "prompt_template", "system_prompt_file": "system_prompt"}


def translate_data(draft: Draft, settings: Collection[str]) -> None:
    """``settings`` are the keys that a source has in tp."""
    _from_old_form(draft, settings)
    usual = draft.take("data.default.dataset_name", "data.train.dataset_name")
    _inline_texts(draft, "data.default")
    for part in ("data.train", "data.validation"):
        if isinstance(listed := draft.left.get(part), list) and all(isinstance(one, dict) for one in listed):
            del draft.left[part]
            draft.left |= {f"{part}.{i}.{name}": value for i, one in enumerate(listed) for name, value in one.items()}
            if sources := [_source(draft, f"{part}.{i}", usual, settings) for i in range(len(listed))]:
                draft.kept[part] = sources
        elif part not in draft.left and draft.under(part):
            draft.kept[part] = _source(draft, part, usual, settings)


def _from_old_form(draft: Draft, settings: Collection[str]) -> None:
    """Older configs describe one data set directly under ``data``."""
    left = draft.left
    if "data.dataset_name" in left or "data.train_data_path" in left:
        for part in ("data.train", "data.validation"):
            draft.drop(part, "the data set named under data takes its place")
        name = draft.take("data.dataset_name", "data.train.dataset_name")
        left["data.train.dataset_name"] = name
        if _simple(name) == "openmathinstruct2":
            left["data.train.split_validation_size"] = 0.05
        elif held := _OLD_VALIDATION.get(_simple(name)):
            left["data.validation.dataset_name"] = held
        for old, new in _OLD_FORM.items():
            if left.get(f"data.{old}") is not None:
                draft.rename(f"data.{old}", f"data.{new}")
    for name in settings:
        if f"data.{name}" in left:
            draft.rename(f"data.{name}", f"data.default.{name}")


def _simple(name: Any) -> str:
    return re.sub(r"[-_]", "", str(name).lower())


def _source(draft: Draft, prefix: str, usual: Any, settings: Collection[str]) -> dict[str, Any]:
    _inline_texts(draft, prefix)
    given = {name: draft.left.pop(f"{prefix}.{name}", None) for name in settings}
    source = {name: value for name, value in given.items() if value is not None}
    if prefix.startswith("data.validation") and (size := source.pop("split_validation_size", None)) is not None:
        draft.dropped.append(Dropped(f"{prefix}.split_validation_size", size, "applies to training data", False))
    name = source.pop("dataset_name", usual)
    path = str(source.pop("data_path", ""))
    key = f"{prefix}.dataset_name"
    simple = _simple(name)
    if simple in _BUILT_IN:
        draft.moved[key] = f"{key}: {_BUILT_IN[simple]['dataset_name']}"
        shared = {setting for setting in settings if draft.left.get(f"data.default.{setting}") is not None}
        return {setting: value for setting, value in _BUILT_IN[simple].items() if setting not in shared} | source
    if name is not None and simple not in _FILE_READERS and "/" not in str(name):
        reason = "NeMo-RL's own code prepares these rows; save them as JSONL, and give that file as data_path"
        draft.dropped.append(Dropped(key, name, reason, True))
    if not path:
        return (
            {} if name is None or simple in _FILE_READERS else {"dataset_name": _RESHAPED.get(simple, name)}
        ) | source
    if found := draft.find(path):
        return {"data_path": str(found)} | source
    is_id = re.fullmatch(r"[\w-]+/[\w.-]+", path) and not re.search(r"\.(jsonl?|parquet|[ct]sv|txt|arrow|gz)$", path)
    return {"dataset_name" if is_id else "data_path": path} | source


def _inline_texts(draft: Draft, prefix: str) -> None:
    """A prompt's text goes into the config, since its file lies in a checkout that the job will not have."""
    for old, new in _TEXTS.items():
        if not isinstance(path := draft.left.get(key := f"{prefix}.{old}"), str):
            continue
        file = draft.find(path)
        if file and file.is_file():
            draft.take(key, f"{prefix}.{new}")
            draft.left[f"{prefix}.{new}"] = read_text(file)
        else:
            draft.drop(key, f"the file was not found; write its text as {prefix}.{new}", changes_result=True)
