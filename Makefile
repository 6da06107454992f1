# CMake and Ninja do the building; this file names the everyday jobs. `make help` lists them.
BUILD ?= build
# For instance CMAKE_FLAGS=-DLATHE_CUDA=OFF
CMAKE_FLAGS ?=
# A folder with reference data: public tokenizers and texts (data/), and lengths of examples (peers/)
SHARED ?=
# The folder of a native build of llama.cpp's programs
LLAMA_CPP ?=
PREFIX ?= /usr/local
PYTEST_FLAGS ?=
BENCH_FLAGS ?=

PYTHON = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lathe/venv/bin/python
LATHE = $(BUILD)/lathe
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all configure install deb demo test sanitize tsan fuzz parity-programs parity parity-long check-long \
  bench kernel-check gpu-check lint format clean help

all: configure ## Build build/lathe
	cmake --build $(BUILD) --target lathe

# Once the folder is set up, Ninja reruns CMake when it has to.
configure: $(BUILD)/build.ninja
	$(if $(CMAKE_FLAGS),cmake -S . -B $(BUILD) $(CMAKE_FLAGS))

$(BUILD)/build.ninja: scripts/install-packages
	scripts/install-packages build
	cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)

install: configure ## Install the program, the C++ library and the manual [PREFIX=DIR]
	cmake --build $(BUILD) --target installed_files
	cmake --install $(BUILD) --prefix "$(PREFIX)"

deb: configure ## Pack the same as build/lathe_VERSION_ARCH.deb
	scripts/install-packages deb
	cmake -S . -B $(BUILD) -DLATHE_LOCAL_GPU=OFF
	cmake --build $(BUILD) --target installed_files
	cd $(BUILD) && cpack

demo: all ## Pretrain a small model, tune it, reward it and sample from it
	scripts/demo $(LATHE) $(BUILD)/demo

test: configure ## Run the C++ tests
	cmake --build $(BUILD) --target lathe tests
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --no-tests=error

SANITIZED = backends graph runtime generate api
sanitize: ## Run the kernels, the compiler, the KV cache and the scheduler under ASan and UBSan
	$(MAKE) configure BUILD=$(BUILD)/sanitize CMAKE_FLAGS="-DLATHE_SANITIZE=ON -DLATHE_CUDA=OFF"
	cmake --build $(BUILD)/sanitize --target $(SANITIZED:=_tests)
	ctest --test-dir $(BUILD)/sanitize --parallel 2 --output-on-failure --no-tests=error \
	  --tests-regex '^($(subst $() ,|,$(SANITIZED)))'

tsan: configure ## Run the thread pool, the loader and the server under ThreadSanitizer
	scripts/install-python test
	cmake --build $(BUILD) --target tsan
	RC_PARAMS=seed=1 $(BUILD)/tsan/tsan_tests --gtest_brief=1 --gtest_filter='Threads.*:Blocks.*:WorkStealing.*:Stages.*'
	TSAN_OPTIONS=halt_on_error=1 LATHE_BUILD="$(abspath $(BUILD))/tsan" "$(PYTHON)" -m pytest \
	  tests/data/test_loading_threads.py $(patsubst %,tests/server/test_serve_%.py,connections errors load sampling) \
	  $(PYTEST_FLAGS)

# The short pass would spend longer on optimising than it could gain.
FUZZ_BUILD = $(BUILD)/fuzz$(if $(SECONDS),-long)
fuzz: all ## Fuzz each parser under ASan and UBSan, briefly or for a time [SECONDS=600]
	scripts/install-packages fuzz
	cmake -S tests/fuzz -B $(FUZZ_BUILD) -G Ninja -DCMAKE_CXX_COMPILER=clang++ \
	  -DCMAKE_CXX_FLAGS=$(if $(SECONDS),-O1,-O0) -DLATHE_BUILD="$(abspath $(BUILD))"
	cmake --build $(FUZZ_BUILD)
	tests/fuzz/run $(FUZZ_BUILD)/fuzz $(SECONDS)

parity-programs: configure
	scripts/install-python test
	grep -q lathe_python $(BUILD)/build.ninja || cmake -S . -B $(BUILD)  # to find nanobind, now installed
	cmake --build $(BUILD) --target lathe lathe_python blocks_probe fp8_probe options_probe text_probe

# A file's tests share fixtures, so one worker takes them all. Each worker imports PyTorch, hence the limit.
parity: parity-programs ## Run the Python tests: parity with transformers and PEFT, commands, server, package [SHARED=DIR]
	scripts/install-packages test
	$(if $(SHARED),,@echo "Without SHARED=DIR, the tests that read its tokenizers and texts are skipped.")
	env -u SHARED $(if $(SHARED),SHARED="$(abspath $(SHARED))") LATHE_BUILD="$(abspath $(BUILD))" \
	  "$(PYTHON)" -m pytest -n auto --maxprocesses 8 --dist loadfile $(PYTEST_FLAGS)

# One at a time: these fill the cores, the memory or the disk, and some print their speed.
parity-long: ## Run the long Python tests, and with SHARED=DIR tune a real model with Lathe and with PEFT
	scripts/install-python test long
	$(MAKE) parity PYTEST_FLAGS="-n 0 -m long -s --durations 20 $(PYTEST_FLAGS)"
	$(if $(SHARED),"$(PYTHON)" tests/train/gsm8k_lora.py --lathe $(LATHE) --work $(BUILD)/parity-long \
	  --data "$(SHARED)/data/gsm8k-train.jsonl",@echo "Without SHARED=DIR, the GSM8K comparison is skipped.")
	$(if $(SHARED),"$(PYTHON)" tests/train/gsm8k_lora.py --lathe $(LATHE) --work $(BUILD)/parity-long-granite \
	  --data "$(SHARED)/data/gsm8k-train.jsonl" --model ibm-granite/granite-4.0-350m --dtype bf16 --batch 2 --held-out 40)

check-long: ## Run everything slow: sanitize, tsan, fuzz, kernel-check and parity-long [SHARED=DIR] [LLAMA_CPP=DIR]
	$(MAKE) --keep-going sanitize tsan fuzz kernel-check parity-long

bench: all ## Time Lathe and its rivals in turn, and draw the README's charts [SHARED=DIR] [LLAMA_CPP=DIR] [BENCH_FLAGS=--help]
	scripts/install-python test
	"$(PYTHON)" bench/compare.py --lathe $(LATHE) --rival own --charts docs $(if $(SHARED),--shared "$(SHARED)") \
	  $(if $(LLAMA_CPP),--llama-cpp "$(LLAMA_CPP)") $(BENCH_FLAGS)

kernel-check: ## Compile the CUDA kernels for each GPU, and check their resources and attention's inner loop
	scripts/install-python long
	"$(PYTHON)" scripts/kernel_check.py

gpu-check: ## Check the CUDA backend on a machine with a GPU
	scripts/gpu-check

lint: configure ## Check formatting, lints, types and the order of includes
	scripts/install-python lint
	"$(PYTHON)" scripts/lint.py --build $(BUILD)

format: ## Format all C++, CUDA and Python
	scripts/install-python lint
	"$(PYTHON)" scripts/lint.py --format

clean: ## Remove the build folder
	rm -rf $(BUILD)

help: ## List these jobs
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile
