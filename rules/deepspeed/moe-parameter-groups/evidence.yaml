finding: {file: train.py, line_has: "AdamW"}
replay: {ranks: 1}
bad: {raises: "None of the param groups are marked as MoE"}
good: {prints: "finished"}
