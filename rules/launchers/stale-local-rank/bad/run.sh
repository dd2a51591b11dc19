export LOCAL_RANK=0
python train.py
