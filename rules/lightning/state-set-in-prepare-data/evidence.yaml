finding: {file: train.py, line_has: "self.rows ="}
bad: {raises: "has no attribute 'rows'"}
good: {prints: "finished"}
