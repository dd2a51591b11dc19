from zero import train

engine = train("ds_config.json")
if engine.global_rank == 0:
    engine.save_checkpoint("out")
