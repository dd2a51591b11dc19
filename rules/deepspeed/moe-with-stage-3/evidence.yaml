finding: {file: ds_config.json, line_has: "stage"}
replay: {ranks: 1}
bad: {raises: "MoE is not supported with ZeRO Stage 3"}
good: {prints: "finished"}
