// Every family. Each is defined by the file of its name in this folder.
LATHE_FAMILY(kLlama)
LATHE_FAMILY(kMistral)
LATHE_FAMILY(kQwen2)
LATHE_FAMILY(kQwen3)
LATHE_FAMILY(kGpt2)
LATHE_FAMILY(kCustom)
LATHE_FAMILY(kLstm)
