finding: {file: train.py, line_has: "sync_batchnorm"}
bad: {prints: "layer: BatchNorm1d"}
good: {prints: "layer: SyncBatchNorm"}
