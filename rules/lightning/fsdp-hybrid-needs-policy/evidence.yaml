finding: {file: train.py, line_has: "HYBRID"}
bad: {raises: "hybrid sharding strategy requires"}
good: {prints: "finished"}
