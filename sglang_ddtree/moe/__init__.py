"""`--ddtree-moe auto`: our kernel for INT4 experts, where it is right and faster than Marlin."""
