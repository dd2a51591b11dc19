finding: {file: train.py, line_has: "gradient_checkpointing"}
replay: {ranks: 1}
bad: {raises: "own activation check"}
good: {prints: "finished"}
