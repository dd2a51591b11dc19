finding: {file: train.py, line_has: "save_only_model"}
replay: {ranks: 1}
bad: {raises: "Can't find a valid checkpoint"}
good: {prints: "finished"}
