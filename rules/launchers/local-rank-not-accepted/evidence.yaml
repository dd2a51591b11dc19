finding: {file: run.sh, line_has: "deepspeed"}
replay: {ranks: 1}
bad: {raises: "unrecognized arguments: --local_rank"}
good: {prints: "finished"}
