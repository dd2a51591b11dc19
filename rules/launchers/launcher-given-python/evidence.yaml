finding: {file: run.sh, line_has: "python"}
replay: {ranks: 1}
bad: {raises: "No such file"}
good: {prints: "finished"}
