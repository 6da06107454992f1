lathe_module(quant lathe_core)
