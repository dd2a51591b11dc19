python train.py +trainer.precision=32
