finding: {file: train.py, line_has: "def configure_model"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
