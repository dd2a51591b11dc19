finding: {file: train.py, line_has: "batch_sampler"}
bad: {raises: "can't inject a (distributed) sampler"}
good: {prints: "finished"}
