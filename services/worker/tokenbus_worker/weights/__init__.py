"""Reading weights and LoRA adapters, sharding them for tensor parallelism, and quantizing them."""
