"""Real servers, on each SGLang release."""
