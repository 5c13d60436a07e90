"""A custom job's settings. Keys that tp doesn't know are the script's."""

import os
from collections.abc import Iterable
from glob import iglob

from tp.config.schema import Context, Finding, Section, setting

SCRIPT = "train.sh"


class CustomConfig(Section, extra="allow"):
    model: str | None = setting(None, "Handed to train.sh as TUNEPLANE_MODEL.")
    train_data: str | None = setting(None, "Handed to train.sh as TUNEPLANE_TRAIN_DATA.")
    validation_data: str | None = setting(None, "Handed to train.sh as TUNEPLANE_VALIDATION_DATA.")

    def check(self, context: Context) -> Iterable[Finding]:
        from tp.lab.selection import holds_secret

        script = context.folder / SCRIPT
        if not script.is_file():
            yield Finding("", f"there is no {script}; write the job's commands in it")
        elif b"\r\n" in (text := script.read_bytes()) or text.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
            yield Finding("", f"{script} was saved as Windows saves text, which bash can't read; run dos2unix on it")
        elif line := holds_secret(script):
            yield Finding("", f"{script}:{line}: looks like a secret; export it in your shell, which jobs inherit")
        for key in ("train_data", "validation_data"):
            path = getattr(self, key)
            if path and path.startswith("/") and not (os.path.exists(path) or any(iglob(path))):
                yield Finding(key, f"there is no {path} here; the script will get it all the same", warning=True)
