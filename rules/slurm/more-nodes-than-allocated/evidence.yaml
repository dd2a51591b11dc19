finding: {file: run.sh, line_has: "torchrun"}
check: {}
bad: {prints: "ranks: 8"}
good: {prints: "ranks: 4"}
replay: {ranks: 1}
