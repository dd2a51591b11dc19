finding: {file: run.sh, line_has: "nproc"}
check: {gpus: null}
replay: {ranks: 1}
bad: {prints: "ranks: 4"}
good: {prints: "ranks: 8"}
