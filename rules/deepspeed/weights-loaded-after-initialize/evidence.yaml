finding: {file: train.py, line_has: "load_state_dict"}
requires: ["deepspeed>=0.16"]
bad: {prints: "weights are about: 0"}
good: {prints: "weights are about: 5"}
