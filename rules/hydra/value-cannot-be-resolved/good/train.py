import hydra
from toy import Toy


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    hydra.utils.instantiate(config.trainer).fit(Toy())


main()
