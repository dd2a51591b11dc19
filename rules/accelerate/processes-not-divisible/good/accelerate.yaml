distributed_type: MULTI_GPU
num_processes: 9
num_machines: 3
main_process_ip: node1
