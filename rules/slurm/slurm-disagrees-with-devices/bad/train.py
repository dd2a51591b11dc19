from toy import Toy, fit

fit(Toy(), strategy="ddp", devices=4)
