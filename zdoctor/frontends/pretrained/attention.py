"""Finds the installed package that provides the attention which a model asks for."""

from __future__ import annotations

import sys

from zdoctor.frontends.versions import installed
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Known, Unknown, Value, known_or
from zdoctor.model.versions import at_least

# The distributions that provide each implementation.
PROVIDERS = {
    "flash_attention_2": ("flash-attn",),
    "flash_attention_3": ("flash-attn-3", "flashattn-hopper"),
}
_KERNELS_FALLBACK_FROM = "5.0"
_OTHER_ENVIRONMENT = Unknown(
    "to know whether flash-attn is installed: run zdoctor in the job's own environment"
)


def attention_package(attention: Value[str], setup: Setup, workspace: Workspace) -> Value[str]:
    """Return the distribution that provides `attention`, if this environment is the job's.

    It is taken to be the job's if the job is checked against the installed Transformers, and its
    launch script selects no environment of its own.
    """
    if not (isinstance(attention, Known) and attention.value in PROVIDERS):
        return ABSENT
    packages = installed()
    if found := next((name for name in PROVIDERS[attention.value] if name in packages), None):
        return Known(found)
    release = workspace.version_of("transformers", attention.at)
    if release.source != "installed" or _selects_environment(setup):
        return _OTHER_ENVIRONMENT
    if "kernels" in packages and at_least(release.version, _KERNELS_FALLBACK_FROM):
        return Known("kernels")
    return ABSENT


def _selects_environment(setup: Setup) -> bool:
    """Return whether the launch script activates an environment other than the running one."""
    exported = setup.launcher.environment.values if setup.launcher else {}
    chosen = (exported[name] for name in ("VIRTUAL_ENV", "CONDA_DEFAULT_ENV") if name in exported)
    return any(
        not sys.prefix.endswith(f"/{str(known_or(each, '?')).strip('./')}") for each in chosen
    )
