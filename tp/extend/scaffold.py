"""`tp plugin new`: a working package, from the files under templates/."""

import re
import shutil
from importlib.metadata import distributions
from pathlib import Path

from tp import __version__
from tp.config.node import Place, printable
from tp.errors import InputError
from tp.extend import registry

KINDS = ("recipe", "reward", "environment")
_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,58}[A-Za-z0-9])?")


def new_plugin(folder: Path, kind: str) -> None:
    """The folder's name is that of the distribution, and of the component in it."""
    import jinja2

    name = folder.name
    if not _NAME.fullmatch(name):
        raise InputError(f"'{printable(name)}' can't name a plugin; use up to 60 letters, digits, - and _: my-{kind}")
    if folder.exists() or folder.is_symlink():
        raise InputError(f"{Place(folder)} already exists; choose another name")
    distribution = registry.canonical(name)
    if any(registry.canonical(other.name or "") == distribution for other in distributions()):
        raise InputError(f"a package named {name} is installed, and pip would replace it; choose another name")
    if {name, f"tp/{name}", f"{name}/{name}"} & registry.components(f"{kind}s").keys():
        raise InputError(f"there is a {kind} named {name} already; choose another name")
    # With a prefix, so that no name hides a module of Python's.
    package = "tp_" + distribution.removeprefix("tp-").replace("-", "_")
    values = {"name": name, "package": package, "kind": kind, "tp_version": __version__}
    templates = Path(__file__).with_name("templates")
    texts = {}
    for source in (templates / "every", templates / kind):
        for file in source.rglob("*.j2"):
            template = jinja2.Template(file.read_text("utf-8"), keep_trailing_newline=True, trim_blocks=True)
            path = file.relative_to(source).as_posix().removesuffix(".j2").replace("package", package)
            texts[folder / path] = template.render(values)
    folder.mkdir(parents=True)
    try:
        for path_on_disk, text in texts.items():
            path_on_disk.parent.mkdir(exist_ok=True)
            path_on_disk.write_text(text, "utf-8")
    except BaseException:
        shutil.rmtree(folder)  # half a package would hold the name
        raise
