finding: {file: train.py, line_has: "save_only_model"}
replay: {ranks: 1}
bad: {raises: "can't be used with"}
good: {prints: "finished"}
