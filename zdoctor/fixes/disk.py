"""Writes mended files, or shows them as a patch."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping

from zdoctor.fixes.source import CannotFix
from zdoctor.model.errors import UsageError
from zdoctor.parsers.files import shown

# For each file's real path, its bytes as they were checked and as they are to be.
Changes = Mapping[str, tuple[bytes, bytes]]


def require_writable(path: str) -> None:
    try:
        status = os.stat(path)
    except OSError as error:
        raise CannotFix(f"{shown(path)} cannot be read ({error.strerror})") from None
    # The mode counts for root too, who could write in spite of it.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise CannotFix(f"{shown(path)} is read-only")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise CannotFix(f"the folder of {shown(path)} is read-only")
    if status.st_nlink > 1:
        raise CannotFix(f"{shown(path)} has a second hard link, which would keep the old text")


def write(changes: Changes) -> None:
    """Each file is whole at every moment, and none is replaced until all are ready."""
    temporaries: dict[str, str] = {}
    done: list[str] = []
    path = ""
    try:
        for path, (_, new) in changes.items():
            # Without the suffix, so that what a crash leaves behind is not taken for a config.
            handle, temporaries[path] = tempfile.mkstemp(".tmp", ".zdoctor-", os.path.dirname(path))
            with open(handle, "wb") as file:
                file.write(new)
                file.flush()
                os.fsync(handle)
            _copy_permissions(path, temporaries[path])
        for path, (old, _) in changes.items():
            with open(path, "rb") as current:
                if current.read() != old:
                    raise UsageError(
                        f"{shown(path)} changed while it was checked. Nothing was written; "
                        "run --fix again."
                    )
        for path in changes:
            os.replace(temporaries[path], path)
            done.append(shown(path))
    except OSError as error:
        outcome = f"Only {', '.join(done)} changed" if done else "Nothing was written"
        raise UsageError(f"cannot write {shown(path)}: {error.strerror}. {outcome}.") from None
    finally:
        for temporary in temporaries.values():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


def _copy_permissions(path: str, temporary: str) -> None:
    status = os.stat(path)
    # Only root may give a file away, but any member of its group may keep that.
    for owner in (status.st_uid, -1):
        with contextlib.suppress(PermissionError):
            os.chown(temporary, owner, status.st_gid)
    shutil.copystat(path, temporary)  # With the access control list.
    os.chmod(temporary, stat.S_IMODE(status.st_mode))
    os.utime(temporary)


def patch(changes: Changes) -> str:
    """A unified diff, for `git apply` or `patch -p1`. Bytes outside UTF-8 become surrogates."""
    return "".join(line for path in sorted(changes) for line in _diff(path, *changes[path]))


def _diff(path: str, old: bytes, new: bytes) -> Iterator[str]:
    before, after = (_quoted(f"{side}/{shown(path).lstrip(os.sep)}") for side in "ab")
    for line in difflib.unified_diff(_lines(old), _lines(new), before, after):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))


def _quoted(name: str) -> str:
    """As git writes a name that would otherwise end early."""
    if name.isprintable() and not set(name) & set('"\\'):
        return name + "\t" * (" " in name)
    plain = range(0x20, 0x7F)
    letters = (
        chr(b) if b in plain and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)
    )
    return f'"{"".join(letters)}"'
