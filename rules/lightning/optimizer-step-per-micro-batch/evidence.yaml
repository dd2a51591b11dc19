finding: {file: train.py, line_has: "+= 1"}
bad: {prints: "counted in 20 batches: 20"}
good: {prints: "counted in 20 batches: 5"}
