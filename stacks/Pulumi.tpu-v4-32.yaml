# Four hosts with 4 TPU v4 chips each.
# It needs v4 quota in us-central2-b, which a project has only once Google has approved a request, or through a
# TPU Research Cloud grant. tpu-v6e-16 has as many chips, and v6e has quota by default.
config:
  podlaunch:kind: tpu
  podlaunch:type: v4-32
  podlaunch:recipe: gemma3-lora
  # gcp:project: my-project    # else GOOGLE_PROJECT
  # podlaunch:grant: trc       # with a TPU Research Cloud grant
