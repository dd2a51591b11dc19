finding: {file: run.sh, line_has: "ntasks"}
replay: {ranks: 2}
bad: {prints: "ranks: 1", replay: {ranks: 1}}
good: {prints: "ranks: 2"}
