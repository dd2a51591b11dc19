"""Writes fixed files atomically, or formats the changes as a patch."""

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
from zdoctor.parsers.files import display_path

# Maps each file's real path to its bytes before and after the fixes.
Changes = Mapping[str, tuple[bytes, bytes]]


def require_writable(path: str) -> None:
    """Raise `CannotFix` unless the file can be replaced safely."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise CannotFix(f"{display_path(path)} cannot be read ({error.strerror})") from None
    # Respect a read-only mode even for root, who could write regardless.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise CannotFix(f"{display_path(path)} is read-only")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise CannotFix(f"the folder of {display_path(path)} is read-only")
    if status.st_nlink > 1:
        raise CannotFix(
            f"{display_path(path)} has a second hard link, which would keep the old contents"
        )


def write(changes: Changes) -> None:
    """Replace each file atomically, once all of the new files have been written in full.

    Raises `UsageError` if a file has changed since it was checked, or cannot be written.
    """
    temporaries: dict[str, str] = {}
    done: list[str] = []
    path = ""
    try:
        for path, (_, new) in changes.items():
            # Use the .tmp suffix, so that a file left behind by a crash is not mistaken for a
            # config.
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
                        f"{display_path(path)} changed while it was being checked. Nothing was "
                        "written; run --fix again."
                    )
        for path in changes:
            os.replace(temporaries[path], path)
            done.append(display_path(path))
    except OSError as error:
        outcome = f"Only {', '.join(done)} changed" if done else "Nothing was written"
        raise UsageError(
            f"cannot write {display_path(path)}: {error.strerror}. {outcome}."
        ) from None
    finally:
        for temporary in temporaries.values():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


def _copy_permissions(path: str, temporary: str) -> None:
    status = os.stat(path)
    # Only root may change the owner, but any member of the file's group may keep the group.
    for owner in (status.st_uid, -1):
        with contextlib.suppress(PermissionError):
            os.chown(temporary, owner, status.st_gid)
    shutil.copystat(path, temporary)  # This also copies the access control list.
    os.chmod(temporary, stat.S_IMODE(status.st_mode))
    os.utime(temporary)


def patch(changes: Changes) -> str:
    """Return a unified diff for `git apply` or `patch -p1`. Non-UTF-8 bytes become surrogates."""
    return "".join(line for path in sorted(changes) for line in _diff(path, *changes[path]))


def _diff(path: str, old: bytes, new: bytes) -> Iterator[str]:
    before, after = (_quoted(f"{side}/{display_path(path).lstrip(os.sep)}") for side in "ab")
    for line in difflib.unified_diff(_lines(old), _lines(new), before, after):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(data: bytes) -> list[str]:
    """Split bytes into lines losslessly. A patch must match the bytes on disk, not their text."""
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))


def _quoted(name: str) -> str:
    """Quote a file name as git does, so that patch tools read the whole name."""
    if name.isprintable() and not set(name) & set('"\\'):
        return name + "\t" * (" " in name)
    plain = range(0x20, 0x7F)
    letters = (
        chr(b) if b in plain and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)
    )
    return f'"{"".join(letters)}"'
