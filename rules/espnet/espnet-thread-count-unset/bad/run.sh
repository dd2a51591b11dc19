python -m espnet2.bin.asr_train --config train.yaml --ngpu 2 --multiprocessing_distributed true
