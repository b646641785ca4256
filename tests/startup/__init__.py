"""Flags, refusals, configs and the doctor, on each SGLang release."""
