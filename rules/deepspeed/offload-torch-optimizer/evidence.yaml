finding: {file: toy.py, line_has: "return torch.optim.AdamW"}
bad: {raises: "ZeRO-Offload with a client provided optimizer"}
good: {prints: "stage: 2"}
