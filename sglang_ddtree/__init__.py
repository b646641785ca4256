"""Fast speculative decoding for MLA models in SGLang."""
