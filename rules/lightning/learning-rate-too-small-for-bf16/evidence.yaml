finding: {file: train.py, line_has: "bf16-true"}
bad: {prints: "most weights changed: False"}
good: {prints: "most weights changed: True"}
