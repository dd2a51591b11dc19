finding: {file: train.py, line_has: "eval_strategy"}
replay: {ranks: 1}
bad: {raises: "didn't pass an `eval_dataset`"}
good: {prints: "finished"}
