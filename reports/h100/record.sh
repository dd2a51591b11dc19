#!/usr/bin/env bash
# Makes this folder's records on one GPU, or those named, such as `one-rank` or `lightning-zero2`.
# It works in a scratch folder, so that the reports hold only relative paths.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
root=$reports/../..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
wanted=" $* "

# Saves a command's output as the file $1. A probe that does not pass is a record too.
save() {
    [[ $wanted == "  " || $wanted == *" ${1%.*} "* ]] || return 0
    "${@:2}" > output || [[ -s output ]]
    mv output "$reports/$1"
}

probe() {
    save "$1.json" zdoctor probe "${@:2}" --log-dir logs --format json
}

record() {
    probe "$1" train.py --gpus 2 --share-gpu --precision bf16,fp16
}

probe one-rank --gpus 1 --precision fp32,bf16,fp16
for precision in fp32 bf16 fp16; do
    probe "two-ranks-$precision" --gpus 2 --share-gpu --precision "$precision"
done
probe eight-ranks --gpus 8 --share-gpu --strategy ddp,fsdp2,zero2
source "$root/reports/trainers.sh"

save probe-speed.txt python "$root/benchmarks/probe_speed.py" --gpus 1
save peak-memory.txt python "$root/benchmarks/peak_memory.py" --gpus 1
save step-time.txt env TURNS=10 python "$root/benchmarks/step_time.py" --gpus 1 --peak-tflops 989
