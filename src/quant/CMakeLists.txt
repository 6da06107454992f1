lathe_module(quant lathe_core)
lathe_probe(blocks_probe quant/probe lathe_quant)
lathe_tests(quant lathe_quant)
