from toy import initialize

initialize("ds_config.json")
