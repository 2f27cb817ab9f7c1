environment: axolotl      # axolotl-cuda on GPUs, and axolotl-cpu on `local`
module: axolotl.cli.train
args: [config.yaml]
