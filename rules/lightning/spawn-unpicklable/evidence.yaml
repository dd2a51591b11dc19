finding: {file: train.py, line_has: "lambda"}
bad: {raises: "pickle local object"}
good: {prints: "finished"}
replay: {starts_own_ranks: true}
