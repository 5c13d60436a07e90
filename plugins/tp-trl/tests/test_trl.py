"""What needs no job. tests/plugins/ in tp's repository trains with it."""

from dataclasses import fields

import pytest
import tp_trl
from tp_trl.kto.config import labelled

import tp

ASKED, GOOD, BAD = [{"role": "user", "content": "?"}], *([{"role": "assistant", "content": text}] for text in "ab")


@pytest.mark.slow
def test_it_keeps_the_contract():
    tp.check_plugin(tp_trl)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "theirs"), [*zip(tp_trl.tp_recipes(), ["GRPOConfig", "KTOConfig"], strict=True)])
def test_every_key_is_one_of_trls(recipe, theirs):
    import trl

    schema = recipe.load_schema()
    assert schema.model_fields.keys() - schema.ours <= {field.name for field in fields(getattr(trl, theirs))}
    assert recipe.framework_versions == (trl.__version__,)


@pytest.mark.parametrize(("cell", "label"), [(True, True), ("FALSE", False), (1.0, True), (0, False), (" no", False)])
def test_a_label_is_read_as_people_write_it(cell, label):
    rows = labelled(tp.Example(ASKED + GOOD, extra={"Label": cell}))
    assert list(rows) == [{"prompt": ASKED, "completion": GOOD, "label": label}]


def test_a_pair_makes_two_rows():
    rows = labelled(tp.Example(ASKED, chosen=GOOD, rejected=BAD))
    assert [(row["completion"], row["label"]) for row in rows] == [(GOOD, True), (BAD, False)]
