finding: {file: train.py, line_has: "accelerator"}
replay: {lifts: false}
bad: {raises: "requires a GPU accelerator"}
good: {prints: "finished"}
