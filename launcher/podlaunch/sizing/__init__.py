"""Estimates the memory, time and cost of a job on a stack, before anything is billed and without importing torch.

`job_inputs` reads the model's shape and the data's size, and `host_specs` describes the hosts. A `Workload` joins the
three. `needs` and `speed` estimate one sharding of a workload, `choose_sharding` picks one, and `plan` reports it.
"""
