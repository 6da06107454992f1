"""The workloads of `lathe bench`, written with PyTorch, transformers and PEFT. torch_bench.py runs them."""
