"""Start, monitor and stop the processes of a distributed run. Nothing here imports torch.

A `Supervisor` asks a fork server to fork one process per rank, and reads the events that the ranks
send back. Under a launcher such as srun, a `Coordinator` extends this to the other processes.
"""
