finding: {file: run.sh, line_has: "--nproc"}
check: {gpus: null}
replay: {ranks: 1}
bad: {prints: "ranks: 1"}
good: {prints: "ranks: 2"}
