environment: llamafactory   # llamafactory-cuda on GPUs, and llamafactory-cpu on `local`
module: llamafactory.launcher
args: [config.yaml]
