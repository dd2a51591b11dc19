finding: {file: recipe.yaml, line_has: "1e-4"}
replay: {ranks: 1}
bad: {raises: "TypeError"}
good: {prints: "finished"}
