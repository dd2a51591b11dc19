"""Valid code from common project idioms that resembles a rule's violation."""

import pytest
from setups import AUTO, MICRO, accelerate, lightning, plain, program, torch_loop, trainer, zero
from support import found

WRAP = "model = DDP(net); optimizer = AdamW(net.parameters())"
ZERO3 = {**AUTO, **zero(3, stage3_gather_16bit_weights_on_model_save=True)}
SAVE = "torch.save(trainer.model.state_dict(), 'a')"
NODES = "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=1\n"
JOINS = {"train.py": program("DDP(nn.Linear(8, 8))")}
RUN = "torchrun --nnodes 2 --nproc_per_node 1"
HYDRA = """
    import hydra
    @hydra.main(config_path=".", config_name="config")
    def main(config): {}; hydra.utils.instantiate(config.trainer).fit(Net())
    main()
"""
TRAINER = "trainer: {_target_: lightning.Trainer, precision: 32, max_steps: %s}"
VALID = {
    "a branch for each engine": trainer(
        ZERO3, then=f"if trainer.is_deepspeed_enabled: trainer.save_model()\nelse: {SAVE}"
    ),
    "a condition on the distributed type": accelerate(
        "DEEPSPEED",
        then="from accelerate import DistributedType\nif accelerator.distributed_type != "
        "DistributedType.DEEPSPEED: accelerator.clip_grad_value_(model, 1)",
    ),
    "a skip on one device only": lightning(
        "devices=2",
        "def training_step(self, batch, index):\n    return None if self.trainer.world_size == 1 "
        "else batch",
    ),
    "a frozen model, which is not wrapped": accelerate(
        "MULTI_GPU",
        then="frozen = nn.Linear(8, 8).requires_grad_(False); frozen.size = "
        "8\naccelerator.prepare(frozen).size",
    ),
    "a key written into the plugin": {
        **accelerate(
            "DEEPSPEED",
            {"deepspeed_config": {"deepspeed_config_file": "ds.json"}},
            before=f"accelerator.state.deepspeed_plugin.deepspeed_config['{MICRO}'] = 4",
        ),
        "ds.json": zero(2),
    },
    "a prefix that is stripped": torch_loop(
        WRAP,
        then="torch.save(model.state_dict(), 'a'); state = "
        "torch.load('a')\nnn.modules.utils.consume_prefix_in_state_dict_if_present(state, "
        "'module.')\nnet.load_state_dict(state)",
    ),
    "gradients averaged by hand": torch_loop(
        "DDP(model := net); optimizer = AdamW(net.parameters())",
        "for p in net.parameters(): dist.all_reduce(p.grad)",
    ),
    "a save with a fallback": plain(
        zero(3),
        "AdamW(net.parameters())",
        "if not engine.save_16bit_model('a'): engine.save_checkpoint('a')",
    ),
    "a layer sharded on each call of the hook": lightning(
        "strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), devices=2",
        "def __init__(self): super().__init__(); self.net = nn.Linear(8, 8)\ndef "
        "configure_model(self): fully_shard(self.net); fully_shard(self)",
    ),
    "torchrun's variables": {
        **JOINS,
        "run.sh": f"{NODES}export PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=a\nsrun {RUN} train.py",
    },
    "an srun for each node": {
        **JOINS,
        "run.sh": NODES
        + "".join(f"srun -N1 {RUN} --master_addr a --node_rank {n} train.py &\n" for n in "01"),
    },
    "SLURM hidden from Lightning": {
        **lightning("devices=2"),
        "run.sh": "#SBATCH --ntasks=1\nunset SLURM_NTASKS\npython train.py",
    },
    "two jobs side by side": {
        **JOINS,
        "run.sh": "#SBATCH --gpus-per-node=2\ntorchrun train.py &\ntorchrun train.py",
    },
    "all variables exported": {**JOINS, "run.sh": "set -a\nNCCL_DEBUG=INFO\ntorchrun train.py"},
    "an autotuned config": {
        **trainer({**AUTO, "zero_optimization": None}),
        "run.sh": "deepspeed --autotuning run train.py",
    },
    "a Hydra sweep": {
        "train.py": program(HYDRA.format("pass")),
        "config.yaml": TRAINER % 1,
        "run.sh": "python train.py -m trainer.precision=32,16",
    },
    "a key that the script adds": {
        "train.py": program(HYDRA.format("open_dict(config)")),
        "config.yaml": TRAINER % "'${steps}'",
    },
    "a value left to the caller": {
        "train.py": program(HYDRA.format("pass")),
        "config.yaml": TRAINER % "'???'",
        "run.sh": 'python train.py "$@"',
    },
    "a template that sed fills": {
        **JOINS,
        "run.sh": "sed s/N/4/ template.json > ds.json\ntorchrun train.py",
        "template.json": {**zero(1), MICRO: "N"},
    },
    "another program's config": {"config.yaml": "data: {class_path: a.B}\ntrain: {epochs: 1}"},
    "a unit test": {**JOINS, "tests/test_refusals.py": program("L.Trainer(gpus=1)")},
}


@pytest.mark.parametrize("files", VALID.values(), ids=VALID)
def test_no_error_or_warning_is_reported(check, files):
    assert found(check(files)) == []
