lathe_module(ops lathe_quant)
