from zero import train

engine = train("ds_config.json")
engine.save_checkpoint("out")
