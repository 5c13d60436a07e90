"""Properties of the merge, against the same rule written out on plain dicts."""

from functools import reduce

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tp.config.layers import read_chain
from tp.config.node import Node, Place, merge
from tp.config.reader import read_value
from tp.config.writer import to_yaml

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=["too_slow"])
scalars = st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from(["no", "010", "2e-5", "text", 0.5])


def mappings(values):
    marker = st.sampled_from([{}, {}, {"_override_": True}, {"_override_": False}])
    return st.builds(lambda keys, extra: keys | extra, st.dictionaries(st.sampled_from("abc"), values), marker)


layer = mappings(st.recursive(scalars, lambda inner: mappings(inner) | st.lists(inner, max_size=2), max_leaves=6))
layers = st.lists(layer, min_size=1, max_size=4)


def expected(lower, upper):
    if isinstance(upper, list):
        return [expected(None, item) for item in upper]
    if not isinstance(upper, dict):
        return upper
    below = lower if isinstance(lower, dict) and not upper.get("_override_") else {}
    return below | {key: expected(below.get(key), value) for key, value in upper.items() if key != "_override_"}


def merged(stack):
    return reduce(merge, (Node.of(data, Place("layer", n + 1)) for n, data in enumerate(stack)), None)


@seeded
@given(layers)
def test_the_merge_follows_its_rule(stack):
    result = merged(stack)
    assert result.to_data() == reduce(expected, stack, None)
    assert "_override_" not in repr(result.to_data())
    assert merged([*stack, stack[-1]]).to_data() == merged([*stack, {}]).to_data() == result.to_data()
    for key, leaf in result.leaves():
        if not isinstance(leaf.value, dict):
            setters = [n + 1 for n, data in enumerate(stack) if Node.of(data, Place("")).get(key)]
            assert leaf.place.line == setters[-1]


@seeded
@given(layers, st.booleans())
def test_defaults_in_a_chain_or_in_a_list_merge_alike(tmp_path_factory, stack, chained):
    folder, last = tmp_path_factory.getbasetemp(), len(stack) - 1
    for n, data in enumerate(stack):
        below = range(max(0, n - 1), n) if chained else range(n if n == last else 0)
        (folder / f"{n}.yaml").write_text(to_yaml({"defaults": [f"{m}.yaml" for m in below], **data}))
    result = reduce(merge, (file.node for file in read_chain(folder / f"{last}.yaml")), None)
    assert result.to_data() == reduce(expected, stack, None)


@seeded
@given(st.lists(scalars | st.text() | st.floats(allow_nan=False, allow_infinity=False), max_size=5))
def test_written_values_read_back_the_same(values):
    text = to_yaml(values)
    assert read_value(text, Place("text")).to_data() == yaml.safe_load(text) == values
