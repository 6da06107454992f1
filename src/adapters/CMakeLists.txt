lathe_module(adapters lathe_models)
