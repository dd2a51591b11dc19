"""The memory of GPUs by name, and the share of it that no tensor can have."""

from __future__ import annotations

import re

from zdoctor.model.errors import UsageError
from zdoctor.model.launch import Allocation, Gpu
from zdoctor.model.values import ABSENT, Known, Unknown, Value, known_or

GIB = 1 << 30
# An allowance for the driver, the CUDA context and cuBLAS, and the same again for NCCL.
_CONTEXT_BYTES = 3 * GIB // 4
# The MiB that nvidia-smi shows for each size in which a card is sold, with ECC on where that costs
# memory. The MI250's figure is for one of its two dies, each of which is a device.
_CARDS: dict[str, tuple[int, ...]] = {
    **{"P100": (16384,), "P40": (23040,), "V100": (16384, 32768), "V100S": (32768,)},
    **{"T4": (15360,), "A2": (15356,), "A10": (23028,), "A10G": (23028,), "A16": (15356,)},
    **{"A30": (24576,), "A40": (46068,), "A100": (40960, 81920), "A800": (40960, 81920)},
    **{"L4": (23034,), "L20": (46068,), "L40": (46068,), "L40S": (46068,)},
    **{"H100": (81559,), "H100 NVL": (95830,), "H800": (81559,), "H20": (97871,)},
    **{"H200": (143771,), "GH200": (97871, 146831), "B200": (183359,), "GB200": (189471,)},
    **{"B300": (275040,), "A4000": (16376,), "A5000": (24564,), "A6000": (49140,)},
    **{"RTX 6000 Ada": (49140,), "RTX PRO 6000": (97887,), "RTX 8000": (49152,)},
    **{"1080 Ti": (11264,), "2080 Ti": (11264,), "Titan RTX": (24576,), "3090": (24576,)},
    **{"4080": (16376,), "4090": (24564,), "5090": (32607,)},
    **{"MI100": (32752,), "MI210": (65520,), "MI250": (65520,), "MI250X": (65520,)},
    **{"MI300X": (196592,), "MI325X": (262128,)},
}
_SIZE = re.compile(r"(?<![\d])(\d{1,3})[ _-]?g(?:i?b)?(?![a-z])|[ _-](\d{2,3})$")
_MIG_SLICE = re.compile(r"(?<![a-z\d])\dg\.(\d{1,3})gb")
# A card's usable MiB are up to this share below its advertised size.
_ADVERTISED_GAP = 0.08


def context_bytes(gpus: int) -> int:
    """Return the memory of one GPU that is used outside torch's allocator."""
    return _CONTEXT_BYTES * (2 if gpus > 1 else 1)


def find(text: str) -> Gpu | None:
    """Recognize a name such as "A100-80GB", "nvidia_h100_80gb_hbm3" or "a100_3g.20gb"."""
    text = text.lower()
    if part := _MIG_SLICE.search(text):
        return Gpu(f"MIG {part[0]}", (int(part[1]) * GIB,))
    names = (name for name in _CARDS if _pattern(name).search(text))
    if (name := max(names, key=len, default=None)) is None:
        return None
    sizes = tuple(mib << 20 for mib in _CARDS[name])
    if not (stated := _SIZE.search(_pattern(name).sub("", text))):
        return Gpu(name, sizes)
    gib = int(stated[1] or stated[2])
    close = (size for size in sizes if abs(1 - size / (gib * GIB)) <= _ADVERTISED_GAP)
    return Gpu(f"{name}-{gib}GB", (next(close, gib * GIB),))


def of_allocation(allocation: Allocation | None) -> Value[Gpu]:
    """Return the GPU that an sbatch script asks for, or an Unknown if its type is not known."""
    if allocation is None:
        return ABSENT
    kind, constraint = allocation.gpu_type, allocation.constraint
    features = known_or(constraint, "")
    # With alternatives, the scheduler decides.
    features = [] if "|" in features else re.split("[&,]", features)
    named = find(kind.value) if isinstance(kind, Known) else None
    stated = kind if named else constraint
    if not (gpu := named or next(filter(None, map(find, features)), None)):
        return Unknown(unknown_name(kind.value)) if isinstance(kind, Known) else ABSENT
    # A feature such as "80gb" tells the sizes of one card apart.
    sized = (find(text) for each in features for text in (each, f"{gpu.name}-{each}"))
    exact = (each for each in sized if each and {*each.sizes} < {*gpu.sizes})
    return Known(next(exact, gpu), getattr(stated, "at", None))


def choose(name: str | None, memory_gib: float | None) -> Gpu | None:
    """Return the GPU of `--gpu` or `--gpu-memory`. Raises UsageError for an unknown name."""
    if name is not None and memory_gib is not None:
        raise UsageError("pass either the GPU's name or its memory, not both.")
    if memory_gib is not None:
        if not 0 < memory_gib < 1 << 20:
            raise UsageError(f"the GPU's memory must be a number of GiB above 0, not {memory_gib}.")
        return Gpu("GPU", (int(memory_gib * GIB),))
    if name is not None and (found := find(name)) is None:
        raise UsageError(unknown_name(name))
    return None if name is None else found


def unknown_name(name: str) -> str:
    return (
        f"the GPU {name!r} is not known; pass --gpu-memory GIB, or --gpu with one of "
        f"{', '.join(_CARDS)}."
    )


def _pattern(name: str) -> re.Pattern[str]:
    # Clusters write "rtx3090", "rtxa6000", "teslav100" and "a100sxm4".
    start = r"(?:(?<![a-z\d])|(?<=tx)|(?<=tesla)|(?<=nvidia))"
    return re.compile(start + "[ _-]?".join(name.lower().split()) + r"(?=$|[^a-z\d]|sxm|pcie)")
