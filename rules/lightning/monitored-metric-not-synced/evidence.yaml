finding: {file: train.py, line_has: "self.log"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
