finding: {file: train.py, line_has: "load_best"}
replay: {ranks: 1}
bad: {raises: "requires the save and eval strategy to match"}
good: {prints: "finished"}
