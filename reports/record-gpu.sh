#!/usr/bin/env bash
# Usage: record-gpu.sh FOLDER [NAME]...
# Makes every record on one GPU, or those named, such as `one-rank` or `lightning-zero2`. Name the
# folder after the card, as in reports/h100. The reports hold only relative paths.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:?name the folder for the records}"
reports=$(cd "$1" && pwd)
shift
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
save step-time.txt env TURNS=10 python "$root/benchmarks/step_time.py" --gpus 1
save model-memory.tsv python "$root/benchmarks/model_memory.py"
save estimate-accuracy.txt python "$root/benchmarks/estimate_accuracy.py" --grid "$reports/model-memory.tsv"
