"""An answer's score depends on its value alone."""

import json
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tp import Completion
from tp.rewards.text import exact_match

pytestmark = pytest.mark.slow  # for building the grammar

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PRESENTATIONS = [
    "{}",
    "${}$",
    r"\boxed{{{}}}",
    "First, 17 + 4 = 21.\n\nSo the result is $\\boxed{{{}}}$.",
    "We get 21, and so\n\\[\n\\boxed{{ {} }}\n\\]\nThat took 3 steps.",
    "It has 7 sides.\n\nAnswer: {}",
    "It has 7 sides.\n\n**Answer:** ${}$",
    "It has 7 sides.\n\n**Final Answer: {}**",
    "It has 7 sides.\n\n### Final Answer\n\\[ {} \\]",
    "It has 7 sides. The answer is \\({}\\).",
    "Final Answer: The final answer is ${}$. I hope it is correct.",
    "Is it 7? <answer> {} </answer>",
    "7 is too few.\n#### {}",
    "<think>\nIt may be \\boxed{{7}}.\n</think>\n\n\\boxed{{{}}}",
    "\\boxed{{777}}\n\nWait, recount.\n\n\\boxed{{{}}}",
]


def math(text, answer):
    from tp.rewards.maths import math

    return math(Completion(text, answer=answer))


whole = st.integers(-1200, 1200)
counting = st.integers(2, 60)


def signed(number):
    return ["-", str(-number)] if number < 0 else [str(number)]


def listed(numbers):
    return [token for number in numbers for token in (",", *signed(number))][1:]


# Each is a value, and the tokens that spell it.
KINDS = [
    whole.map(lambda n: (n, signed(n))),
    st.integers(1, 99_999).map(lambda n: (n, [f"{n / 1000:.3f}"])),
    st.tuples(counting, counting).map(lambda p: (Fraction(*p), [r"\frac{", str(p[0]), "}", "{", str(p[1]), "}"])),
    st.tuples(counting, counting).map(lambda p: (Fraction(*p), [str(p[0]), "/", str(p[1])])),
    st.tuples(counting, counting).map(lambda p: (p[0] ** 2 * p[1], [str(p[0]), r"\sqrt{", str(p[1]), "}"])),
    counting.map(lambda n: (n, [str(n), r"\pi"])),
    st.tuples(whole, whole).map(lambda p: (p, ["(", *listed(p), ")"])),
    st.tuples(whole, whole, whole).map(lambda p: (p, ["(", *listed(p), ")"])),
    st.tuples(whole, counting).map(lambda p: (p, ["[", *listed([p[0], sum(p)]), ")"])),
    st.lists(st.integers(0, 99), min_size=2, max_size=4, unique=True).map(lambda p: (set(p), listed(p))),
    st.tuples(counting, counting).map(lambda p: (p, [str(p[0]), "x", "^", "2", "+", str(p[1]), "y"])),
    st.tuples(st.integers(11, 99), counting).map(lambda p: (p, [str(p[0] / 10), r"\times", f"10^{{-{p[1]}}}"])),
    st.tuples(counting, st.sampled_from(["cm", "m", "kg"])).map(lambda p: (p, [str(p[0]), rf"\text{{ {p[1]}}}"])),
    st.sampled_from("ABCDE").map(lambda letter: (letter, ["(", letter, ")"])),
]


@st.composite
def spaced(draw, tokens):
    return "".join(draw(st.sampled_from(["", "", " ", "  "])) + token for token in tokens).strip()


@seeded
@given(st.data(), st.one_of(KINDS), st.sampled_from(PRESENTATIONS), st.sampled_from(PRESENTATIONS))
def test_neither_spacing_nor_presentation_changes_the_score(data, answer, reply, reference):
    _, tokens = answer
    assert math(reply.format(data.draw(spaced(tokens))), reference.format(data.draw(spaced(tokens))))


@seeded
@given(st.data(), st.sampled_from(KINDS), st.sampled_from(PRESENTATIONS))
def test_another_value_scores_nothing(data, kind, reply):
    (value, tokens), (other, others) = data.draw(kind), data.draw(kind)
    assume(value != other)
    assert not math(reply.format(data.draw(spaced(tokens))), data.draw(spaced(others)))


@pytest.mark.parametrize("name", ["spaced_tuple", "answer_line", "tiny_numbers", "list_gold", "math_other"])
def test_the_field_cases(tp, cases, name):
    file = cases / f"{name}.jsonl"
    right = [json.loads(line)["right"] for line in file.read_text().splitlines()]
    assert tp("score", file, "--reward", "math", "--json").json() == right


def test_a_decimal_comma_in_a_reference_gets_a_warning(tp, tmp_path):
    (file := tmp_path / "scored.csv").write_text("completion;answer\n4.5;4,5\n")
    assert "such as '4,5' seem to have a decimal comma" in tp("score", file, "--reward", "math").err


@pytest.mark.parametrize(
    ("given", "reference"),
    [
        (r"12\text{ centimeters}", r"12\text{ cm}"),
        ("12 cm", r"12\,\mathrm{cm}"),
        ("12 m", r"12\text{ m}"),
        ("12", r"12\text{ cm}^2"),
        (r"12 \text{ square feet}", r"12\text{ ft}^2"),
        ("18 apples", "18"),
        (r"\$18.90", "18.9"),
        ("30", r"30^\circ"),
        ("30 degrees", r"30^{\circ}"),
        (r"50\%", "50"),
        (r"0.5\%", "0.005"),
        ("101", "101_2"),
        ("101_{2}", "101_2"),
        ("1A_{16}", "1A_16"),
        ("C", r"\text{(C)}"),
        ("C. 12", "(C)"),
        ("64 and 27", "27, 64"),
        (r"x = 1 \text{ or } x = 2", "1, 2"),
        ("100,200", "200, 100"),
        ("100,200", "100200"),
        (r"10,\!080", "10080"),
        ("1,000", "1{,}000"),
        ("x = 5", "5"),
        ("0.333333", r"\frac13"),
        ("3.5e-8", r"3.5\times10^{-8}"),
        ("6.02e23", r"6.02\times10^{23}"),
        ("0.001x", r"\frac{x}{1000}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
        ("2π", r"2\pi"),
        ("5i + 6", "6+5i"),
        (r"(-\infty, 2) \cup (3, \infty)", r"(-\infty,2)\cup(3,\infty)"),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1/2\\2\end{pmatrix}"),
        (r"137 \frac{1}{2}", "137.5"),
        ("sqrt(4)", "2"),
        ("New York", r"\text{new york}"),
        ("[1, 2]", "[1,2]"),
        (r"\frac{m}{m+M}", r"\frac{m}{M+m}"),
        ("5 mg", "5"),
        ("1,500,000", "1.5 million"),
        (r"1.5\text{ million dollars}", "1500000"),
        ("1.5 million", "1.5"),
        ("1 1/2", "1.5"),
        ("2½ hours", r"2\frac12"),
        ("3√2", r"3\sqrt{2}"),
        ("x²+1", "x^2+1"),
        ("3.0 × 10⁸ m/s", "3e8"),
        ("3 x 10^8", "300000000"),
        (r"\frac{1}{6}", r"0.1\overline{6}"),
        (r"\emptyset", r"\varnothing"),
        (r"12^{\text{th}}", "12"),
        (r"10\,\text{k}\Omega", "10"),
        (r"2.5\,\mu\text{m}", "2.5"),
        (r"12\ \text{N}\cdot\text{m}", "12"),
        (r"15\text{ m}\cdot\text{s}^{-1}", "15 m/s"),
        ("5th", "5"),
        ("09:05", "9:05"),
        (r"\frac{3}{10}", "3:10"),
    ],
)
@pytest.mark.parametrize("reply", [r"So $\boxed{{{}}}$.", "It has 7 sides.\nAnswer: {}"])
def test_the_same_value_in_another_spelling(reply, given, reference):
    assert math(reply.format(given), reference)


@pytest.mark.parametrize(
    ("given", "reference"),
    [
        ("12 hours", "12 minutes"),
        (r"12\text{ cm}^2", r"12\text{ cm}^3"),
        (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
        ("3x", "3"),
        ("1 1/2", "11/2"),
        ("(B) 12", "(C) 12"),
        ("(A) or (C)", "C"),
        ("3 or 5", "5"),
        ("200,100", "100,200"),
        ("(7, 2)", "(2, 7)"),
        ("[1, 4]", "1 < x < 4"),
        ("1", "[1, 2]"),
        ("(1e-9, 2e-9)", "(2e-9, 1e-9)"),
        ("x = 1e-9", "2e-9"),
        ("-1e-9", "1e-9"),
        ("10^{-400}", "10^{-401}"),
        ("1,000 + 234", "1234"),
        ("", "0"),
        (r"\frac{M}{M+m}", r"\frac{m}{M+m}"),
        (r"\pi(R^2-r^2)", "0"),
        (r"5\text{ mW}", r"5\text{ MW}"),
        ("2", "2mg"),
        (r"1.5\text{ billion}", r"1.5\text{ million}"),
        ("1 1/2", "1"),
        ("10:30", "5:15"),
        ("2023-01-05", "2023-05-01"),
        ("IV", "VI"),
        ("on", "no"),
        (r"5\text{ cents}", r"\$5"),
        (r"5\text{ feet }6\text{ inches}", r"6\text{ feet }5\text{ inches}"),
        (r"10\text{ m/s north}", r"10\text{ m/s south}"),
    ],
)
@pytest.mark.parametrize("reply", [r"So $\boxed{{{}}}$.", "Answer: {}"])
def test_another_value_in_a_like_spelling(reply, given, reference):
    assert not math(reply.format(given), reference)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("The answer is 18 dollars, earned over 7 days.", "18", "7"),
        ("The speed is 3.0 x 10^8 m/s", "3e8", "3"),
        (r"\boxed{18}. Of 2 forms I chose \boxed{}.", "18", "2"),
        ("Answer: 72 clips in 2 months", "72", "2"),
        ("So James runs **540 meters** in 1 week.", "540", "1"),
        ("**Answer: B**\n\nThe value is 12.", "B", "12"),
        ("Of these 4, the correct option is B.", "B", "4"),
    ],
)
def test_what_explains_an_answer_is_not_the_answer(reply, right, wrong):
    assert math(reply, right)
    assert not math(reply, wrong)


def test_boxes_that_are_listed_are_one_answer():
    assert math(r"$\boxed{1}$ and $\boxed{2}$", "2, 1")
    assert not math(r"$\boxed{1}$ or $\boxed{2}$", "2")


@pytest.mark.parametrize("answer", ['["Oslo", "Christiania"]', "['Bergen', 'Oslo']", '{"target": ["Oslo"]}'])
def test_any_accepted_answer_will_do(answer):
    options = {"pattern": None, "ignore_case": False, "ignore_punctuation": False}
    assert [exact_match(Completion(text, answer=answer), **options) for text in ("Oslo", "Rome")] == [True, False]
    assert [math(text, answer) for text in ("Answer: Oslo", "Answer: Rome")] == [True, False]
