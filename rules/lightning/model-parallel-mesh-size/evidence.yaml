finding: {file: train.py, line_has: "data_parallel_size"}
bad: {raises: "should equal the world size"}
good: {prints: "finished"}
