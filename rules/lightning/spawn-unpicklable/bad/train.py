import lightning as L
from toy import Toy, fit


def ramp(step):
    return step / 100


class Ramp(L.Callback):
    def __init__(self):
        self.weight = lambda step: ramp(step)


if __name__ == "__main__":
    fit(Toy(), strategy="ddp_spawn", callbacks=[Ramp()])
