"""A DeepSpeed config with typos, and its contents after the safe fixes and after all fixes."""

TYPOS = (
    '\ufeff{\r\n\t// Ours.\r\n\t"train_micro_batch_size_per_gpu": "4",\r\n'
    '\t"gradient_cliping": 0.5, # typo\r\n\t"zero_optimization": {"stge": 2,},\r\n}'
).encode()
SAFE = TYPOS.replace(b'"4"', b"4").replace(b"stge", b"stage")
ALL = SAFE.replace(b"cliping", b"clipping")
