"""The process that builds the model and traces it. Only this part of `estimate` imports torch."""
