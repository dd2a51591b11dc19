finding: {file: train.py, line_has: "hybrid_shard"}
replay: {ranks: 1}
bad: {raises: "only available with FSDP1"}
good: {prints: "finished"}
