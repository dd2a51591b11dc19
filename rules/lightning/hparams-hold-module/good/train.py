from torch import nn
from toy import Toy, fit


class Tuned(Toy):
    def __init__(self, backbone):
        super().__init__()
        self.save_hyperparameters(ignore=["backbone"])
        self.net = backbone


fit(Tuned(nn.Linear(8, 8)), strategy="deepspeed_stage_2")
