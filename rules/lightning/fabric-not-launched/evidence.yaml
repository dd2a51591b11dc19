finding: {file: train.py, line_has: "L.Fabric"}
bad: {raises: "you must call `.launch()`"}
good: {prints: "finished"}
