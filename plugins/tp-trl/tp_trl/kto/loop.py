"""trl/kto on one rank."""

import json
from collections.abc import Sequence

import trl
from datasets import Dataset

from tp import Example, Job
from tp_trl.kto.config import labelled
from tp_trl.session import Session


def run(job: Job) -> None:
    session = Session(job, trl.KTOConfig)
    template = job.config.tokenizer.chat_template_kwargs

    def dataset(examples: Sequence[Example]) -> Dataset:
        rows = [
            row | {"tools": json.dumps(example.tools)} | ({"chat_template_kwargs": template} if template else {})
            for example in examples
            for row in labelled(example)
        ]
        return Dataset.from_list(rows, on_mixed_types="use_json")

    train = dataset(session.data.train)
    validation = session.data.validation and dataset(session.data.validation)
    # KTO pairs each row with its neighbours, so TRL itself never shuffles.
    if job.config.data.shuffle:
        train = train.shuffle(job.config.seed)
    session.train(session.trainer(trl.KTOTrainer, train, validation))
