from zero import train

engine = train("ds_config.json")
print("prescales:", not engine.postscale_gradients())
