finding: {file: run.sh, line_has: "torchrun"}
check: {gpus: 4}
replay: {ranks: 1}
bad: {prints: "meet at: 127.0.0.1"}
good: {prints: "meet at: node1"}
