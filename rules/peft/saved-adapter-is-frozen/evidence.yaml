finding: {file: train.py, line_has: "PeftModel.from"}
replay: {ranks: 1}
bad: {raises: "doesn't have any parameter that requires a gradient"}
good: {prints: "finished"}
