finding: {file: train.py, line_has: "load_universal"}
requires: ["deepspeed>=0.18,<0.20.4"]
bad: {prints: "weight decay: [0.1, 0.1]"}
good: {prints: "weight decay: [0.1, 0.0]"}
