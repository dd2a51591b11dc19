finding: {file: run.sh, line_has: "python train"}
replay: {ranks: 1}
bad: {raises: "RANK expected, but not set", replay: {starts_own_ranks: true}}
good: {prints: "finished"}
