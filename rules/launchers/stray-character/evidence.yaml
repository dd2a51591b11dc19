finding: {file: run.sh, line_has: "lr 0"}
replay: {ranks: 1}
bad: {prints: "lr: 0.1"}
good: {prints: "lr: 0.001"}
