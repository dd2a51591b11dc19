#!/usr/bin/env bash
# Creates the environment $2, with the releases in tests/older-stack.txt in front of the packages of
# the environment $1. Sharing torch and the test tools saves most of the download.
set -euo pipefail
newest=$(cd "$1" && pwd -P)
older=$2
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$newest/bin/python" -m venv --clear --without-pip "$older"
older=$(cd "$older" && pwd -P)
echo "import site; site.addsitedir('$(packages "$newest")')" > "$(packages "$older")/newest.pth"
"$older/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts \
    --requirement "$(dirname "$0")/../tests/older-stack.txt"
# These commands belong to shared packages, but must start this environment's Python.
for command in pytest torchrun zdoctor; do
    sed "1,2s|$newest/bin/|$older/bin/|" "$newest/bin/$command" > "$older/bin/$command"
    chmod +x "$older/bin/$command"
done
"$older/bin/python" -m compileall -qq -j 0 "$(packages "$older")" || true
