from zero import train

train("ds_config.json")
