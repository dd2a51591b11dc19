finding: {file: accelerate.yaml, line_has: "num_processes"}
check: {gpus: null}
replay: {ranks: 1}
bad: {prints: "ranks: 6"}
good: {prints: "ranks: 9"}
