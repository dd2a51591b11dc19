"""The table of supported frameworks.

To support another package, write its frontend in a folder of its own and add one entry to
`FRONTENDS`. Classes and functions are named by "module:name" strings, so that a check imports only
the frontends that its files use.
"""

from typing import NamedTuple


class Stub(NamedTuple):
    """A `PackageStub` subclass, and how to construct it."""

    name: str
    cls: str
    # The names of the stubs that the constructor takes after the `Program`: "loop" and "weights",
    # which model plain torch, or any stub that is loaded earlier.
    takes: tuple[str, ...] = ()


class Frontend(NamedTuple):
    """What the rest of `zdoctor check` has to know about one framework."""

    # The top-level packages whose import loads `stubs`. The first is the framework's own name.
    import_names: tuple[str, ...] = ()
    # The import names of other frontends whose stubs are loaded first.
    requires: tuple[str, ...] = ()
    stubs: tuple[Stub, ...] = ()
    # The names that the framework is installed under, if they differ from its own name.
    distributions: tuple[str, ...] = ()
    # The endings of the class and function names whose call starts a job.
    job_calls: tuple[str, ...] = ()
    # What the prefilter looks for in a script's text, if that differs from `job_calls`.
    job_text: tuple[str, ...] = ()
    # Whether the prefilter accepts a star import, which may hide the package, in place of its name.
    matches_star_import: bool = False
    # The `file_types.kind_of` its config file, and the function that reads such a file when no
    # script or other config uses it. The function takes a path and a Workspace and returns a Setup.
    config_kind: str = ""
    config_reader: str = ""


# Configs are read in this order, so one that can name a DeepSpeed config comes before DeepSpeed.
FRONTENDS = (
    Frontend(
        import_names=("lightning", "pytorch_lightning", "lightning_fabric"),
        stubs=(
            Stub("fabric", "zdoctor.frontends.lightning.fabric:FabricStub", ("loop",)),
            Stub("lightning", "zdoctor.frontends.lightning.stub:LightningStub", ("loop",)),
            Stub("lightning-1", "zdoctor.frontends.lightning.argparse_methods:ArgparseMethodsStub"),
            Stub("lightning-cli", "zdoctor.frontends.lightning.cli:CliStub", ("lightning",)),
        ),
        distributions=("lightning", "pytorch-lightning"),
        job_calls=("Trainer", "CLI", "Fabric"),
        matches_star_import=True,
    ),
    Frontend(
        import_names=("transformers", "trl", "sentence_transformers"),
        stubs=(
            Stub("hf-parser", "zdoctor.frontends.transformers.parser:ParserStub"),
            Stub("tokenizers", "zdoctor.frontends.pretrained.tokenizers:TokenizerStub"),
            Stub("datasets", "zdoctor.frontends.pretrained.datasets:DatasetStub"),
            Stub(
                "pretrained",
                "zdoctor.frontends.pretrained.stub:PretrainedStub",
                ("loop", "tokenizers"),
            ),
            Stub("trl", "zdoctor.frontends.trl.stub:TrlStub"),
            Stub(
                "transformers",
                "zdoctor.frontends.transformers.stub:TransformersStub",
                ("loop", "tokenizers"),
            ),
        ),
        job_calls=("Trainer", "TrainingArguments"),
        config_kind="hf-trainer",
        config_reader="zdoctor.frontends.transformers.recipes:read_file",
    ),
    Frontend(
        import_names=("peft", "unsloth"),
        requires=("transformers",),
        stubs=(Stub("peft", "zdoctor.frontends.peft.stub:PeftStub", ("pretrained",)),),
    ),
    Frontend(config_kind="espnet", config_reader="zdoctor.frontends.espnet:read_file"),
    Frontend(
        import_names=("accelerate",),
        requires=("deepspeed",),
        stubs=(
            Stub(
                "accelerate",
                "zdoctor.frontends.accelerate.stub:AccelerateStub",
                ("loop", "weights"),
            ),
        ),
        job_calls=("Accelerator",),
        config_kind="accelerate",
        config_reader="zdoctor.frontends.accelerate.config_only:read_file",
    ),
    Frontend(
        config_kind="zdoctor",
        config_reader="zdoctor.frontends.trainer_config.config:read_file",
    ),
    Frontend(
        import_names=("deepspeed",),
        stubs=(Stub("deepspeed", "zdoctor.frontends.deepspeed.stub:DeepSpeedStub", ("loop",)),),
        job_calls=("initialize",),
        job_text=("initialize(",),
        config_kind="deepspeed",
        config_reader="zdoctor.frontends.deepspeed.config:read_file",
    ),
    Frontend(
        import_names=("hydra",),
        stubs=(Stub("hydra", "zdoctor.frontends.hydra.stub:HydraStub"),),
        job_text=("instantiate",),
    ),
    # Hydra's stub models OmegaConf too, but OmegaConf starts no job.
    Frontend(import_names=("omegaconf",), requires=("hydra",)),
    Frontend(
        import_names=("fire", "jsonargparse", "tyro", "draccus", "pyrallis"),
        stubs=(Stub("entry-points", "zdoctor.frontends.entry_points.stub:EntryPointStub"),),
    ),
    # Every program gets the torch stubs, so `PackageStubs` creates them itself.
    Frontend(
        import_names=("torch",),
        job_calls=("DataParallel", "DDP", "FSDP", "fully_shard"),
        job_text=("DataParallel", "fully_shard", "init_process_group"),
    ),
)
JOB_CALLS = tuple(name for frontend in FRONTENDS for name in frontend.job_calls)


def find_frontend(package: str) -> Frontend | None:
    """Return the frontend for a top-level package name, or None if the package has none."""
    return next((each for each in FRONTENDS if package in each.import_names), None)
