finding: {file: train.py, line_has: "load_in_4bit"}
not_run: it needs bitsandbytes. With bitsandbytes 0.51 on CPU, such a job raised this error.
source: {package: transformers, file: transformers/trainer_utils.py, has: "You cannot perform fine-tuning on purely quantized models"}
