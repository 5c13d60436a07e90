"""A plugin, as its module would be written."""

import json
import os
import time
from pathlib import Path

from tp import Conversation, Cooker, GenericSFT, Section, TaskEncoder, hookimpl, setting


class CaptionOptions(Section):
    question: str = setting("Describe it.", "What the user asks.")


def caption(files, question):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": files["txt"].decode()}]
    return Conversation(messages)


class DiaryOptions(Section):
    file: str = setting(..., "Gets a line for each sample.")
    seconds: float = setting(0, "How long a sample takes.")


class Diary(GenericSFT):
    """Notes which process encodes which reply."""

    def __init__(self, processor, file, seconds):
        super().__init__(processor)
        self.file, self.seconds = Path(file), seconds

    def encode(self, conversation):
        time.sleep(self.seconds)
        with self.file.open("a") as file:
            file.write(json.dumps([os.getpid(), conversation.messages[-1]["content"]]) + "\n")
        return super().encode(conversation)


@hookimpl
def tp_cookers():
    return [Cooker(name="caption", function=f"{__name__}:caption", options=f"{__name__}:CaptionOptions")]


@hookimpl
def tp_task_encoders():
    options = f"{__name__}:DiaryOptions"
    return [TaskEncoder(name="diary", function=f"{__name__}:Diary", options=options, families=("text",))]
