finding: {file: accelerate.yaml, line_has: "sync_module"}
replay: {ranks: 1}
bad: {raises: "set `--fsdp_sync_module_states` to `True`"}
good: {prints: "finished"}
