finding: {file: run.sh, line_has: "NCCL_P2P_DISABLE=1"}
replay: {ranks: 1}
bad: {prints: "seen: None"}
good: {prints: "seen: 1"}
