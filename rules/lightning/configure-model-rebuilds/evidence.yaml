finding: {file: train.py, line_has: "self.net ="}
bad: {prints: "tests what was trained: False"}
good: {prints: "tests what was trained: True"}
