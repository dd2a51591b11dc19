finding: {file: train.py, line_has: "return None"}
bad: {raises: "Skipping the `training_step` by returning None"}
good: {prints: "finished"}
