finding: {file: train.py, line_has: "accelerator"}
replay: {patches: false}
bad: {raises: "requires a GPU accelerator"}
good: {prints: "finished"}
