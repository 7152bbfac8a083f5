"""Real programs and models for the preloaded library, in tests and in `python -m ggml_hosts`, which times them."""
