"""Code generation with TorchInductor and CUDA graphs. Only this package uses private torch APIs."""
