"""Lightning: a `Trainer` built in Python or by LightningCLI, with all that it is given."""
