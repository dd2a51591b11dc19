"""Checks and runs the guide's examples, each set of files once."""

import json
import shutil
from types import SimpleNamespace

from guide_pages import files_of
from support import write

import zdoctor


class Guide:
    def __init__(self, replay, tmp_path_factory):
        self._replay, self._new_folder = replay, lambda: tmp_path_factory.mktemp("guide")
        self._runs = {}
        self._base_model = None

    def check(self, files):
        write(folder := self._new_folder(), files)
        return zdoctor.check(folder)

    def attempt(self, files, script=None, ranks=2, after=None):
        """What guide_ranks.py saw, with `failure` and `folder`. `after` is an earlier run, whose
        files this one finds."""
        files = files_of(files) if isinstance(files, str) else files
        key = json.dumps([files, script, ranks, after and str(after.folder)])
        if key not in self._runs:
            folder = self._new_folder()
            if after:
                shutil.copytree(after.folder, folder, symlinks=True, dirs_exist_ok=True)
            elif "base-model" in files.get("train.py", ""):
                shutil.copytree(self._with_base_model(), folder, dirs_exist_ok=True)
            write(folder, files)
            script = script or ("run.sh" if "run.sh" in files else "train.py")
            failure = self._call(f"run({str(folder)!r}, {script!r})", ranks)
            seen = json.loads((folder / "seen.json").read_text())
            self._runs[key] = SimpleNamespace(failure=failure, folder=folder, **seen)
        return self._runs[key]

    def run(self, *given, **named):
        run = self.attempt(*given, **named)
        assert run.failure is None, run.failure
        return run

    def _with_base_model(self):
        if not self._base_model:
            self._base_model = self._new_folder()
            assert self._call(f"save_base_model({str(self._base_model)!r})", 1) is None
        return self._base_model

    def _call(self, call, ranks):
        write(folder := self._new_folder(), {"train.py": f"import guide_ranks\nguide_ranks.{call}"})
        failure, output = self._replay(folder, ranks=ranks)
        return failure and f"{failure}\n{output}"
