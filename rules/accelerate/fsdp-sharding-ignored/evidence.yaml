finding: {file: accelerate.yaml, line_has: "SHARD_GRAD_OP"}
bad: {prints: "sharding: FULL_SHARD"}
good: {prints: "sharding: SHARD_GRAD_OP"}
