finding: {file: run.sh, line_has: "ntasks"}
replay: {ranks: 2}
bad: {raises: "this variable is not supported"}
good: {prints: "finished"}
