import lightning as L
from toy import Toy, fit


class Ramp(L.Callback):
    def __init__(self):
        self.steps = 0
        self.weight = lambda step: step / 100

    def state_dict(self):
        return {"steps": self.steps}


fit(Toy(), strategy="ddp", callbacks=[Ramp()])
