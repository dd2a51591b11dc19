finding: {file: train.py, line_has: "torch.save"}
replay: {ranks: 1}
bad: {prints: "saved weights: 0"}
good: {prints: "saved weights: 64"}
