finding: {file: run.sh, line_has: "--include"}
replay: {ranks: 1}
bad: {raises: "Cannot specify num_nodes/gpus"}
good: {prints: "finished"}
