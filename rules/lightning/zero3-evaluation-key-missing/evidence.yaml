finding: {file: train.py, line_has: "trainer.test"}
bad: {raises: "KeyError"}
good: {prints: "finished"}
