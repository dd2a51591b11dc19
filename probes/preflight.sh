#!/usr/bin/env bash
# For the top of a job script or a CI step: check the setup, then probe this machine.
#   bash preflight.sh config.yaml --gpus 8 --strategy zero2 || exit
set -euo pipefail

setup=${1:?usage: preflight.sh SETUP [flags of zdoctor probe]}
shift

zdoctor check "$setup"
zdoctor probe --timeout 600 "$@"
