"""What the tests share: servers, models, rigging and the kernels' simulator."""
