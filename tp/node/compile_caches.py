"""Keeps what Triton, inductor, vLLM and CUDA have compiled from one attempt of a run to the next.

They lock their files and write many small ones, which NFS and Lustre take badly. So they work on the node's own disk,
and each rank has one archive in the run directory, which it alone writes and replaces by rename.
"""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from threading import Event, Lock, Thread
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from tp.runs.log import say

_FOLDER = "compile-caches"
_COMPILERS = ("torch", "triton", "vllm")
_OF_ONE_NODE = "gpu_p2p_access_cache"
"""vLLM's note of which GPUs reach each other."""
_LOOK_EVERY = 60.0

_Listing = dict[Path, tuple[int, int]]
"""Each file's size and time."""


class CompileCaches:
    """The caches are only ever an aid, so no failure here ends a job."""

    def __init__(self, run_dir: Path, rank: int, root: Path, hardware: str) -> None:
        self.root = root
        """On the node. Each cache is a folder in it."""
        self._archive = run_dir / _FOLDER / f"rank_{rank}.zip"
        self._made_for = "\n".join([str(root), hardware, *map(_version, _COMPILERS)]).encode()
        self._saved: _Listing = {}
        self._seen: _Listing = {}
        self._writing = Lock()

    def restore(self) -> None:
        try:
            with ZipFile(self._archive) as archive:
                if archive.comment == self._made_for:
                    archive.extractall(self.root)
        except FileNotFoundError:
            return
        except (OSError, EOFError, BadZipFile, zlib.error, RuntimeError, ValueError) as error:
            say(f"warning: cannot unpack {self._archive} ({error}), so this rank compiles anew")
            for folder in self.root.iterdir():  # the last file may be torn
                shutil.rmtree(folder, ignore_errors=True)
        self._saved = self._listing()

    def save(self) -> None:
        """It writes nothing where no file has changed."""
        with self._writing:
            listing = self._listing()
            if listing == self._saved:
                return
            draft = self._archive.with_name(f".{self._archive.name}.{os.getpid()}")
            try:
                self._pack(listing, draft)
                if self._listing() == listing:  # or else a compiler was at work, and a file may be torn
                    draft.replace(self._archive)
                    self._saved = listing
            except OSError as error:
                if self._listing() == listing:
                    say(f"warning: cannot write {self._archive} ({error}), so the next attempt may compile anew")
                    self._saved = listing  # a full disk is not tried again each minute
            with suppress(OSError):
                draft.unlink()

    def save_if_quiet(self) -> None:
        """If no file has changed since the last call."""
        listing = self._listing()
        if listing == self._seen:
            self.save()
        self._seen = listing

    def _pack(self, listing: _Listing, draft: Path) -> None:
        draft.parent.mkdir(exist_ok=True)
        with ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.comment = self._made_for
            for file in listing:
                archive.write(file, file.relative_to(self.root))

    def _listing(self) -> _Listing:
        listing = {}
        for folder, _, names in os.walk(self.root):
            for file in (Path(folder, name) for name in names if not name.startswith(_OF_ONE_NODE)):
                with suppress(OSError):  # a compiler's draft may be gone by now
                    status = file.stat()
                    listing[file] = (status.st_size, status.st_mtime_ns)
        return listing


@contextmanager
def compile_caches(run_dir: Path, rank: int, hardware: str) -> Iterator[CompileCaches]:
    """Unpacks this rank's, and saves them in a thread, since a node may fail with no warning."""
    caches = CompileCaches(run_dir, rank, _new_root(run_dir, rank), hardware)
    ended = Event()

    def keep() -> None:
        while not ended.wait(_LOOK_EVERY):
            caches.save_if_quiet()

    try:
        caches.restore()
        Thread(target=keep, daemon=True).start()
        yield caches
    finally:
        ended.set()
        shutil.rmtree(caches.root, ignore_errors=True)


def discard_compile_caches(run_dir: Path) -> None:
    shutil.rmtree(run_dir / _FOLDER, ignore_errors=True)


def _new_root(run_dir: Path, rank: int) -> Path:
    """Its path is the same in each attempt, since Triton's and vLLM's files name each other by absolute paths."""
    digest = sha256(os.fsencode(run_dir)).hexdigest()[:12]
    root = Path(tempfile.gettempdir(), f"tp-caches-{digest}-{rank}")
    shutil.rmtree(root, ignore_errors=True)  # what a killed attempt left
    try:
        root.mkdir(mode=0o700)
    except FileExistsError:  # it is another user's, whose code must not run here
        return Path(tempfile.mkdtemp(prefix="tp-caches-"))
    return root


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""
