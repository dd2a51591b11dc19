finding: {file: run.sh, line_has: "--node_rank"}
check: {gpus: 4}
replay: {ranks: 1}
bad: {prints: "node rank: 0"}
good: {prints: "node rank: 1"}
