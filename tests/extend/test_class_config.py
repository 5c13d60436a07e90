import subprocess
import sys
import textwrap

import cloudpickle
import pytest

from tp.config.node import Node, Place
from tp.config.schema import Context, Section
from tp.config.validation import run_checks, validate_node
from tp.errors import InputError
from tp.extend.class_config import ClassConfig

SHAPES = """
    from abc import ABC, abstractmethod
    from typing import Annotated
    from pydantic import Field

    class Shape(ABC):
        def __init__(self, canvas, colour):
            self.canvas, self.colour = canvas, colour

        @abstractmethod
        def area(self): ...

    class Square(Shape):
        def __init__(self, side: Annotated[float, Field(gt=0)] = 1.0, **shared):
            super().__init__(**shared)
            self.side = side

        def area(self):
            return self.side**2

    class Dot(Shape):
        def area(self):
            return 0
"""
OWN = """
    from tp_shapes import Shape
    print("imported")

    class Disc(Shape):
        def __init__(self, canvas, radius: float, filled: bool = True):
            self.canvas, self.radius, self.filled = canvas, radius, filled

        def area(self):
            return 3 * self.radius**2

    class Plain(Shape):
        pass

    class Stranger(dict):
        pass

    class Orphan:
        pass
"""


class ShapeConfig(ClassConfig):
    kind = "shape"
    base = "tp_shapes:Shape"
    named = {"square": "tp_shapes:Square", "dot": "tp_shapes:Dot"}  # noqa: RUF012
    given = ("canvas",)
    colour: str = "red"


class Picture(Section):
    shape: ShapeConfig


@pytest.fixture
def context(tmp_path, monkeypatch):
    files = {"site/tp_shapes.py": SHAPES, "common/own.py": OWN, "site/tp_discs/round.py": OWN}
    for name, source in (files | {"site/tp_discs/__init__.py": "print('imported')"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield Context(tmp_path, tmp_path)
    for name in [name for name in sys.modules if name.startswith(("tp_shapes", "tp_discs"))]:
        del sys.modules[name]


def complaints(context, **keys):
    node = Node.of({"shape": keys}, Place("config"))
    validated = validate_node(node, Picture, {}, on_node=False)
    return [problem.message for problem in (*validated.problems, *run_checks(validated.certain, node, context))]


@pytest.mark.parametrize("name", ["common/own.py:Disc", "own.py:Disc", "tp_discs.round:Disc", "tp_discs.round.Disc"])
def test_a_class_is_checked_without_running_it_and_then_built(context, capsys, name):
    assert complaints(context, type=name, radius=2) == []
    assert complaints(context, type=name) == ["shape.radius: is required; set it"]
    assert complaints(context, type=name, radius="wide") == ['shape.radius: must be a number, not "wide"']
    assert "did you mean filled?" in complaints(context, type=name, radius=2, filed=True)[0]
    assert capsys.readouterr().out == ""
    disc = ShapeConfig(type=name, radius=2).build(context, canvas="paper")
    assert (disc.area(), disc.canvas, disc.filled) == (12, "paper", True)


def test_shared_keys_reach_the_base_class(context):
    square = ShapeConfig(type="square", side=3, colour="blue").build(context, canvas="paper")
    assert (square.area(), square.colour, square.canvas) == (9, "blue", "paper")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"type": "sqare"}, "shape.type: unknown shape sqare; did you mean square?"),
        ({"type": "square", "side": 0}, "shape.side: is out of range at 0"),
        ({"type": "dot", "color": "blue"}, "shape.color: dot takes no such key; did you mean colour?"),
        ({"type": "square", "canvas": 1}, "shape.canvas: tp gives this to the shape"),
        ({"type": "own.py:Plain", "size": 1}, "takes no such key"),
        ({"type": "own.py:Disk"}, "did you mean Disc?"),
        ({"type": "own.py:Orphan"}, "must be a subclass of tp_shapes.Shape"),
        ({"type": "tp_discs.round:Disk"}, "did you mean Disc?"),
        ({"type": "tp_discs.flat:Disc"}, "could not import tp_discs.flat"),
        ({"type": "own.py:Disc", "radius": 1, "colour": []}, "shape.colour must be text"),
    ],
)
def test_mistakes_name_the_key(context, keys, message):
    (complaint,) = complaints(context, **keys)
    assert message in complaint


def test_a_value_that_only_the_node_knows_is_not_missing(context):
    assert complaints(context, type="own.py:Disc", radius="${oc.env:RADIUS}") == []


@pytest.mark.parametrize(("name", "message"), [("Stranger", "must be a subclass"), ("Plain", "needs the method area")])
def test_the_job_refuses_a_class_that_does_not_fit(context, name, message):
    with pytest.raises(InputError, match=message):
        ShapeConfig(type=f"own.py:{name}").build(context, canvas=None)


def test_an_instance_from_a_lab_file_can_go_to_another_process(context):
    disc = ShapeConfig(type="own.py:Disc", radius=1).build(context, canvas=None)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).area())"
    other = subprocess.run(
        [sys.executable, "-c", program], input=cloudpickle.dumps(disc), cwd=context.lab / "site", capture_output=True
    )
    assert other.stdout == b"3.0\n"
