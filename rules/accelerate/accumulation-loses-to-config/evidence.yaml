finding: {file: train.py, line_has: "Accelerator(grad"}
bad: {prints: "accumulation: 1"}
good: {prints: "accumulation: 2"}
