finding: {file: train.py, line_has: "SHARDED_STATE_DICT"}
bad: {prints: "steps that Adam has counted: 1"}
good: {prints: "steps that Adam has counted: 2"}
