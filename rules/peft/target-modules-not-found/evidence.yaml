finding: {file: train.py, line_has: "c_attn"}
replay: {ranks: 1}
bad: {raises: "not found in the base model"}
good: {prints: "finished"}
