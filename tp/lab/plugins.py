"""plugins.lock.json: the version and the code of each plugin that an experiment is run with."""

import json
import os
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from tp.config.node import Place, printable
from tp.config.reader import read_text
from tp.errors import InputError
from tp.extend import registry
from tp.extend.package import Package

PLUGINS_LOCK = "plugins.lock.json"
_FORMAT = 1
_IN_SNAPSHOT = "plugins"


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    digest: str


@dataclass(frozen=True)
class PluginLock:
    folder: Path
    """The experiment's."""

    @property
    def file(self) -> Path:
        return self.folder / PLUGINS_LOCK

    def read(self) -> dict[str, Pin]:
        if not os.path.lexists(self.file):
            return {}
        fix = f"delete it, and run `{self._install('SPEC')}` for each plugin"
        try:
            given = json.loads(read_text(self.file))
            if given["format"] != _FORMAT:
                raise InputError(f"{Place(self.file)}: written by a newer tp; upgrade tp")
            pins = [Pin(pin["name"], pin["version"], pin["digest"]) for pin in given["plugins"]]
            if not all(isinstance(value, str) for pin in pins for value in vars(pin).values()):
                raise TypeError
            return {registry.canonical(pin.name): pin for pin in pins}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{Place(self.file)}: this lock is damaged; {fix}") from None

    def write(self, pins: dict[str, Pin]) -> None:
        if not pins:
            self.file.unlink(missing_ok=True)
            return
        draft = self.file.with_name(f".{PLUGINS_LOCK}.new")
        content = {"format": _FORMAT, "plugins": [asdict(pins[name]) for name in sorted(pins)]}
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(self.file)

    def check(self) -> None:
        """Raises `InputError` unless every locked plugin is installed as it was, and works."""
        for name, pin in self.read().items():
            plugin = self._installed(name, pin)
            if faults := registry.faults(plugin):
                raise InputError(f"{Place(self.file)}: the plugin {name} cannot be used: {faults[0]}")
            self._compare(pin, Package.of(plugin))

    def copy(self, snapshot: Path) -> None:
        for name, pin in self.read().items():
            # The copy is what is compared, in case the plugin is being upgraded at this moment.
            self._compare(pin, Package.of(self._installed(name, pin)).copy(snapshot / _IN_SNAPSHOT))

    def _installed(self, name: str, pin: Pin) -> registry.Plugin:
        if plugin := next((plugin for plugin in registry.plugins() if plugin.name == name), None):
            return plugin
        drop = shlex.join(["tp", "plugin", "remove", name, "--exp", self.folder.name])
        message = f"the plugin {name} {pin.version} is not installed; run `{self._install('SPEC')}`, or `{drop}`"
        raise InputError(f"{Place(self.file)}: {printable(message)}")

    def _compare(self, pin: Pin, package: Package) -> None:
        if package.version != pin.version:
            found = f"{package.version} is installed"
        elif package.digest() != pin.digest:
            found = "its installed code has changed"
        else:
            return
        fix = f"install it again as it was, or accept the change with `{self._install(package.name)}`"
        raise InputError(f"{Place(self.file)}: " + printable(f"locked to {pin.name} {pin.version}, but {found}; {fix}"))

    def _install(self, spec: str) -> str:
        return shlex.join(["tp", "plugin", "install", spec, "--exp", self.folder.name])


def use_locked_plugins(snapshot: Path) -> None:
    """Makes this process take the snapshot's plugins, whatever has been installed or removed since."""
    registry.pin(snapshot / _IN_SNAPSHOT)
