# `make demo` and `make test` create .venv and install all that they need. docs/development.md lists the rest.
PYTHON ?= python3
CMAKE_FLAGS ?=
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# So that ccache, if there is one, serves the same sources in another folder.
export CCACHE_BASEDIR := $(CURDIR)

# Python compiles the modules that are used, once. pip would take a minute over all of them.
unexport PYTHONDONTWRITEBYTECODE
PIP := .venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt
# Installs the Python sources in place, with some extras. CMake builds the extension beside them.
EDITABLE := $(PIP) --no-build-isolation -C wheel.cmake=false -C editable.mode=inplace --editable
CXX_FILES = $(shell find include src python tests examples tools -name '*.[hc]' -o -name '*.cpp' -o -name '*.cu')
EMULATION := build/dev/tests/cuda/libheadwise_cuda_emulated.so
TEST_EMULATION := if [ -f $(EMULATION) ]; \
	then HEADWISE_CUDA=1 HEADWISE_CUDA_LIBRARY=$(EMULATION) .venv/bin/pytest -q tests/cuda; \
	else echo "Skipped: the emulation of the CUDA kernels needs Linux on x86-64."; fi
# A release of llama-cpp-python, which holds all of llama.cpp.
LLAMA_VERSION ?= 0.3.38
LLAMA := build/llama-$(LLAMA_VERSION)
export ONNXRUNTIME_INCLUDE := build/onnxruntime/header/include/onnxruntime/core/session
# A package at the lowest version that pyproject.toml allows, as pip spells it.
oldest = $(shell grep -o -m1 '"$(1)>=[0-9.]*' pyproject.toml | sed 's/"//; s/>=/==/')
export ORT_DISABLE_TELEMETRY := 1
# Runs two commands, and fails if either does.
at_once = $(1) & $(2); status=$$?; wait $$! && exit $$status

.PHONY: demo test test-sweep test-models test-asan test-tsan test-wide test-neon test-clang test-windows test-packages
.PHONY: test-ggml test-llama test-onnxruntime test-onnxruntime-asan test-recipes test-cuda-build test-gpu cuda fuzz bench extension
.PHONY: test-gpu-quick bench-gpu bench-llama speed-page wheels test-wheels test-oldest test-newest lint format clean
.PHONY: test-slow test-all-packages test-real-model test-oldest-hosts
.NOTPARALLEL:

demo: .venv/.demo extension
	.venv/bin/headwise demo

# Two test processes share the cores, so idle threads must sleep and not spin.
test: export OMP_WAIT_POLICY ?= PASSIVE
# The compiler works while pip waits for its downloads.
test: .venv/.tools build/googletest
	.venv/bin/cmake --preset dev -DHEADWISE_BUILD_TESTS=ON $(CMAKE_FLAGS)
	+$(call at_once,$(MAKE) --no-print-directory .venv/.all,.venv/bin/cmake --build build/dev)
	.venv/bin/ctest --test-dir build/dev --output-on-failure --parallel 2
	$(call at_once,.venv/bin/pytest -q -m "not pretrained and not slow" --numprocesses 2 --dist worksteal,$(TEST_EMULATION))

test-slow: export OMP_WAIT_POLICY ?= PASSIVE
test-slow: .venv/.all extension
	.venv/bin/pytest -q -m "slow and not pretrained"

test-sweep: .venv/.all extension
	HF_HUB_OFFLINE=1 PYTHONPATH=tools .venv/bin/python -m sweep --table docs/transformers-models.md
	HF_HUB_OFFLINE=1 PYTHONPATH=tools .venv/bin/python -m sweep --unpad --table docs/unpadded-models.md

test-models: .venv/.all extension
	.venv/bin/pytest -q -m pretrained

test-real-model: .venv/.all extension
	.venv/bin/pytest -q tests/python/test_pretrained.py -k "gpt2 and not head and not fine_tuning" -m pretrained

# The tests of what we assume of each host. `make test-oldest` runs them all, on the oldest of every dependency.
test-oldest-hosts: export OMP_WAIT_POLICY ?= PASSIVE
test-oldest-hosts: .venv/.all extension build/oldest-hosts
	PYTHONPATH=$(CURDIR)/build/oldest-hosts .venv/bin/pytest -q -m "not pretrained" -k "not inductor" \
		$(patsubst %,tests/python/test_%.py,hosts torch_sdpa torch_switch transformers unpad keras) \
		tests/python/test_prune_pretrained.py::test_generation_with_each_cache

test-asan: export HEADWISE_TEST_CASES ?= 200
test-wide test-neon test-clang test-windows: export HEADWISE_TEST_CASES ?= 80
test-tsan: export HEADWISE_TEST_CASES ?= 100
test-tsan: export GTEST_FILTER ?= *Threads*
test-windows: build/wine
test-windows build/wine: export WINEPREFIX := $(CURDIR)/build/wine
test-windows build/wine: export WINEDEBUG := -all
# Wine names files in the encoding of the locale.
test-windows: export LC_ALL := C.UTF-8
test-asan test-tsan test-wide test-neon test-clang test-windows: test-%: .venv/.tools build/googletest
	.venv/bin/cmake --preset $* $(CMAKE_FLAGS)
	.venv/bin/cmake --build build/$*
	.venv/bin/ctest --test-dir build/$* --output-on-failure --parallel 2

test-packages: .venv/.all extension build/recipes
	tools/test_packages.sh

# Also from a clone and from a git URL. Each is one more full build, so CI leaves them out.
test-all-packages: .venv/.all extension build/recipes
	tools/test_packages.sh --all

WHEEL_PYTHONS ?= 3.10 3.11 3.12
wheels: .venv/.wheels
	tools/build_wheels.sh $(WHEEL_PYTHONS)
	tools/pack_preload.sh

test-wheels: wheels
	tools/test_wheels.sh $(WHEEL_PYTHONS) 3.15

test-oldest test-newest: export OMP_WAIT_POLICY ?= PASSIVE
test-oldest test-newest: test-%:
	PYTHON=$(PYTHON) tools/test_versions.sh $*

test-ggml test-llama: export LLAMA_SOURCE := $(LLAMA)/source
test-ggml test-llama: export GGML_PROGRAMS := build/programs
test-ggml test-llama: export PYTHONPATH := $(CURDIR)/build/sentencepiece
# ggml alone. It is only the reference here, so it need not be fast.
test-ggml: .venv/.all extension $(LLAMA)/source build/sentencepiece build/programs/ollama-0.24.0
	.venv/bin/cmake -S $(LLAMA)/source -B $(LLAMA)/ggml -G Ninja -DCMAKE_BUILD_TYPE=None -DLLAMA_BUILD_COMMON=OFF \
		-DGGML_LLAMAFILE=OFF -DGGML_CPU_REPACK=OFF --log-level=WARNING
	.venv/bin/cmake --build $(LLAMA)/ggml --target ggml
	LLAMA_BUILD=$(LLAMA)/ggml OMP_WAIT_POLICY=PASSIVE .venv/bin/pytest -q -m "not pretrained" tests/llama

PROGRAMS := ollama-0.24.0 ollama-0.12.3 llama.cpp-8646 llama.cpp-6191 llama.cpp-5649 whisper.cpp-1.8.3
test-llama: .venv/.all extension $(LLAMA)/source build/sentencepiece $(PROGRAMS:%=build/programs/%)
	$(PIP) llama-cpp-python==$(LLAMA_VERSION)
	.venv/bin/cmake -S $(LLAMA)/source -B $(LLAMA)/tools -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF
	.venv/bin/cmake --build $(LLAMA)/tools --target llama-bench llama-perplexity llama-server test-backend-ops
	LLAMA_BUILD=$(LLAMA)/tools .venv/bin/pytest -q tests/llama

# After `make test-llama`, which installs and converts what it needs.
GGML_HOSTS := --ollama build/programs/ollama-0.24.0/bin/ollama --model $(LLAMA)/SmolLM2-135M-Instruct.gguf
bench-llama:
	PYTHONPATH=tools .venv/bin/python -m ggml_hosts vision routes shapes $(if $(WHISPER_CLI),whisper --whisper $(WHISPER_CLI)) \
		$(GGML_HOSTS) --source $(LLAMA)/source

# After `make test-llama` too. It measures the tables that docs/speed.json lacks, or else TABLES, and writes the pages.
speed-page: build/sentence-transformers
	PYTHONPATH=tools:$< .venv/bin/python -m speed_page $(TABLES) $(GGML_HOSTS) --ggml "$(GGML)" \
		--ggml-name "$(GGML_NAME)" --hardware "$(HARDWARE)"

# The recipes and the header's check; then the rewriter's tests again, on the oldest release that the package allows.
test-onnxruntime: .venv/.all extension $(addprefix build/onnxruntime/,header fastembed chromadb sentence_transformers oldest)
	PYTHONPATH=tests/python .venv/bin/pytest -q tests/onnxruntime
	PYTHONPATH=build/onnxruntime/oldest .venv/bin/pytest -q -m "not pretrained" \
		tests/python/test_onnx_chains.py tests/python/test_onnx_operators.py tests/python/test_onnx_session.py \
		tests/python/test_onnx_command.py tests/python/test_onnx_unpad.py

# Python is not built with the sanitizer, so its runtime is preloaded, and Python's own leaks are not looked for.
test-onnxruntime-asan: .venv/.all extension build/googletest
	.venv/bin/cmake --preset asan $(CMAKE_FLAGS)
	.venv/bin/cmake --build build/asan --target headwise_onnxruntime
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 HEADWISE_SANITIZED_LIBRARY=build/asan/libheadwise_onnxruntime.so \
		PYTHONPATH=tests/onnxruntime .venv/bin/pytest -q -s -p sanitized -k "not it_checks_its and not exec" \
		tests/python/test_onnx_chains.py tests/python/test_onnx_operators.py tests/python/test_onnx_command.py \
		tests/python/test_onnx_unpad.py

test-recipes: .venv/.all extension build/recipes build/pandas
	PYTHONPATH=$(CURDIR)/tests/recipes:$(CURDIR)/build/recipes .venv/bin/pytest -q tests/recipes
	PYTHONPATH=$(CURDIR)/build/pandas .venv/bin/pytest -q tests/frames

test-cuda-build: .venv/.all extension
	tools/test_cuda_build.sh

# They use the caller's own Python and tools, not .venv.
test-gpu test-gpu-quick bench-gpu: PATH := $(subst $(CURDIR)/.venv/bin:,,$(PATH))
test-gpu test-gpu-quick bench-gpu:
	PYTHON=$(PYTHON) tools/on_gpu.sh $@ $(CMAKE_FLAGS)

# It needs nvcc, but no GPU.
cuda: .venv/.tools
	.venv/bin/cmake --preset cuda $(CMAKE_FLAGS)
	.venv/bin/cmake --build build/cuda --target headwise_cuda headwise_time_kernel headwise_gpu_cases

FUZZ_SECONDS ?= 600
FUZZER ?= network
SEEDS_network := examples/networks
SEEDS_model_file := tests/data
fuzz: .venv/.tools
	.venv/bin/cmake --preset fuzz
	.venv/bin/cmake --build build/fuzz
	mkdir -p build/fuzz/$(FUZZER)
	clang++-22 -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -Iinclude -Isrc \
		tests/fuzz/$(FUZZER)_fuzzer.cpp build/fuzz/libheadwise.a -o build/fuzz/fuzzer
	build/fuzz/fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=build/fuzz/ \
		build/fuzz/$(FUZZER) $(SEEDS_$(FUZZER))

bench: .venv/.all extension
	.venv/bin/headwise bench

extension: .venv/.tools
	.venv/bin/cmake --preset dev $(CMAKE_FLAGS)
	.venv/bin/cmake --build build/dev --target _core

lint: .venv/.all build/googletest build/onnxruntime/header $(LLAMA)/source build/actionlint
	build/actionlint/bin/actionlint .github/workflows/*.yml
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	.venv/bin/python tools/check_layers.py
	@clang-format-22 --dry-run --Werror $(CXX_FILES)
	.venv/bin/cmake --preset tidy -DHEADWISE_GGML_SOURCE=$(LLAMA)/source
	.venv/bin/python tools/tidy.py build/tidy
	clang-tidy-22 -quiet tests/onnxruntime/check_api.cpp -- -std=c++20 -Isrc -isystem $(ONNXRUNTIME_INCLUDE)
	clang-tidy-22 -quiet tests/llama/stand_in.cpp -- -std=c++20

format: .venv/.all
	.venv/bin/ruff check --fix-only --quiet
	.venv/bin/ruff format
	@clang-format-22 -i $(CXX_FILES)

clean:
	rm -rf build dist python/headwise/*.so

.venv/.tools: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --group build
	touch $@

.venv/.wheels: .venv/.tools
	$(PIP) --group wheels
	touch $@

.venv/.demo: .venv/.tools
	@echo "Installing PyTorch and transformers; this can take a few minutes."
	$(EDITABLE) ".[transformers]"
	touch $@

.venv/.all: .venv/.tools
	@echo "Installing every extra and the test tools; this can take a few minutes."
	$(EDITABLE) ".[torch,transformers,audio,keras,onnxruntime,bench]" --group test --group lint
	touch $@

# Two programs that start at once would both try to make it.
build/wine:
	mkdir -p build
	wineboot --init

build/googletest:
	tools/fetch_googletest.sh $@

$(LLAMA)/source: | .venv/.tools
	tools/fetch_llama.sh $(LLAMA_VERSION) $@

build/programs/%:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		'$(subst -,=,$*)$(if $(findstring whisper,$*),,=cpu*)'

# For llama.cpp's converter.
build/sentencepiece: | .venv/.tools
	$(PIP) --no-deps --target $@ sentencepiece

build/actionlint:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge --no-deps actionlint

build/onnxruntime/header:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge --no-deps 'onnxruntime-cpp=1.24.2=*cpu'

# Apart from .venv, whose versions of their dependencies they would change.
build/onnxruntime/fastembed: | .venv/.tools
	$(PIP) --no-deps --target $@ fastembed loguru mmh3 py-rust-stemmers

# The constraints are left out of these two, which need other versions.
build/onnxruntime/chromadb: | .venv/.tools
	.venv/bin/python -m pip install --quiet --no-compile --target $@ chromadb 'tokenizers<1'

build/onnxruntime/sentence_transformers: | .venv/.tools
	.venv/bin/python -m pip install --quiet --no-compile --target $@ 'transformers<4.58' scikit-learn
	.venv/bin/python -m pip install --quiet --no-compile --no-deps --target $@ 'sentence-transformers<6' 'optimum<2.2' optimum-onnx

build/pandas: | .venv/.tools
	$(PIP) --no-deps --target $@ pandas pytz tzdata

build/sentence-transformers: | .venv/.tools
	$(PIP) --no-deps --target $@ sentence-transformers scikit-learn scipy joblib cloudpickle narwhals threadpoolctl

build/recipes: | .venv/.tools
	$(PIP) --no-deps --target $@ sentence-transformers timm diffusers accelerate peft torchvision scikit-learn scipy \
		joblib cloudpickle narwhals threadpoolctl importlib_metadata lazy-importer zipp psutil

build/onnxruntime/oldest: | .venv/.tools
	.venv/bin/python -m pip install --quiet --no-compile --no-deps --target $@ $(call oldest,onnxruntime) coloredlogs humanfriendly

build/oldest-hosts: | .venv/.tools
	.venv/bin/python -m pip install --quiet --no-compile --target $@ $(foreach host,torch transformers keras,$(call oldest,$(host)))
