"""The bundled trainer under `engine: jax`: Gemma 3 from keras-hub, with LoRA. The launcher imports only `settings`."""
