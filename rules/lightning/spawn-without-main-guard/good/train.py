from toy import Toy, fit

if __name__ == "__main__":
    fit(Toy(), strategy="ddp_spawn")
