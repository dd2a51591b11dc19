"""Models of the Hugging Face Hub: how they are loaded, and what the code then does to them."""
