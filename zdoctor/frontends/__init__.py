"""Trees to the Setup that their real consumer would run: one module or package a consumer."""
