finding: {file: hub.py, line_has: "Trainer(model"}
check: {target: ["torch==2.5.1"]}
source:
  package: transformers
  file: transformers/utils/import_utils.py
  has: "Disabling PyTorch because PyTorch >= 2.6"
not_run: it needs package versions other than the installed ones
