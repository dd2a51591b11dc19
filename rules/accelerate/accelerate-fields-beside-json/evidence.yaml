finding: {file: accelerate.yaml, line_has: "zero_stage"}
bad: {raises: "variables will be ignored"}
good: {prints: "finished"}
