finding: {file: train.py, line_has: "\"ddp\""}
bad: {raises: "not used in producing the loss"}
good: {prints: "finished"}
