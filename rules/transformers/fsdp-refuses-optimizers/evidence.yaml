finding: {file: train.py, line_has: "optimizers="}
replay: {ranks: 1}
bad: {raises: "not allowed if PyTorch FSDP"}
good: {prints: "finished"}
