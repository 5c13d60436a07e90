"""A reward's name and options are checked without running its code."""

import pytest

from tp.rewards.config import RewardConfig

JUDGE = {"base_url": "http://127.0.0.1:9/v1", "model": "m"}
CODE = """
raise SystemExit("validation must not run this")
def first(completion, size: int, *, word="x"): ...
async def second(completions, **options): ...
"""


@pytest.fixture(autouse=True)
def files(save_rows):
    save_rows(CODE, "common/rewards/two.py")
    save_rows("def _aid(): ...\ndef only(completion): ...", "common/rewards/one.py")
    save_rows("\ndef reward(:", "common/rewards/broken.py")


@pytest.mark.parametrize(
    ("name", "options", "key", "message"),
    [
        ("maths", {}, "name", "did you mean math?"),
        ("one", {}, "name", "did you mean common/rewards/one.py?"),
        ("math", {"strict": True}, "options.strict", "unknown key"),
        ("length", {"limt": 3}, "options.limt", "did you mean limit?"),
        ("length", {"limit": 0}, "options.limit", "out of range at 0; use a value ≥ 1"),
        ("length", {"target": 9, "limit": 3}, "options.target", "above the limit"),
        ("format", {"pattern": "("}, "options.pattern", "not a regular expression"),
        ("format", {"pattern": "\boxed"}, "options.pattern", "single quotes"),
        ("judge", {"model": "m"}, "options.base_url", "required"),
        ("judge", JUDGE | {"base_url": "http://me:secret@127.0.0.1"}, "options.base_url", "no password"),
        ("judge", JUDGE | {"api_key_env": "sk-secret"}, "options.api_key_env", "not the key itself"),
        ("judge", JUDGE | {"api_key_env": "TP_TEST_UNSET"}, "options.api_key_env", "is not set"),
        ("common/rewards/on.py", {}, "name", "did you mean common/rewards/one.py?"),
        ("common/rewards/two.py:frist", {}, "name", "did you mean first?"),
        ("common/rewards/two.py", {}, "name", "two.py:FUNCTION"),
        ("common/rewards/broken.py", {}, "name", "broken.py:2: is not valid Python"),
        ("common/rewards/two.py:first", {}, "options.size", "required"),
        ("common/rewards/two.py:first", {"size": "big"}, "options.size", "a whole number"),
        ("common/rewards/two.py:first", {"size": 1, "wrd": 1}, "options.wrd", "did you mean word?"),
    ],
)
def test_mistakes(here, name, options, key, message):
    (finding,) = RewardConfig(name=name, options=options).check(here)
    assert finding.key == key and message in finding.message and "secret" not in finding.message


@pytest.mark.parametrize(
    ("entry", "name", "group", "options"),
    [
        ("length", "length", False, {"target": 0, "limit": 1024, "unit": "tokens"}),
        ("one.py", "only", False, {}),
        ({"name": "common/rewards/two.py:first", "options": {"size": "3"}}, "first", False, {"size": 3}),
        ({"name": "two.py:second", "options": {"any": [1]}}, "second", True, {"any": [1]}),
    ],
)
def test_what_an_entry_loads(here, entry, name, group, options):
    reward, arguments = RewardConfig.model_validate(entry).load(here)
    assert (reward.name, reward.group, arguments) == (name, group, options)
