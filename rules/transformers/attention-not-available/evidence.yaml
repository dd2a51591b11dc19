finding: {file: train.py, line_has: "attn_impl"}
replay: {ranks: 1}
bad: {raises: "FlashAttention2 has been toggled on"}
good: {prints: "finished"}
