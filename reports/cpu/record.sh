#!/usr/bin/env bash
# Records a probe on two CPU ranks for each Trainer and engine, or for those named, such as
# `lightning-zero2`. It works in a scratch folder, so that the reports hold only relative paths.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
wanted=" $* "

record() {
    [[ $wanted == "  " || $wanted == *" $1 "* ]] || return 0
    # A probe that fails is a record too.
    zdoctor probe train.py --cpu 2 --precision fp32,bf16 --log-dir logs --format json \
        > report.json || [[ $? == 1 ]]
    mv report.json "$reports/$1.json"
}

source "$reports/../trainers.sh"
