# Each target installs and builds whatever it needs first.

LLVM ?= /usr/lib/llvm-22
export SHIPLAP_LLVM_ROOT := $(LLVM)
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.venv/cuda/bin
# Some tests only wait for a timeout, so there is one more worker than there are cores.
PYTEST := python -m pytest -q -n $(shell expr $$(nproc) + 1) --dist worksteal --durations 10

.PHONY: build setup demo test lint docs wheel gpu-bundle sanitize clean

build: setup
	@test -f build/build.ninja || cmake -S . -B build -G Ninja --log-level=WARNING \
	  -DCMAKE_C_COMPILER=$(LLVM)/bin/clang -DCMAKE_CXX_COMPILER=$(LLVM)/bin/clang++ \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DSHIPLAP_LLVM_ROOT=$(LLVM) \
	  -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld -DCMAKE_SHARED_LINKER_FLAGS=-fuse-ld=lld \
	  -DSHIPLAP_CUDA_INCLUDE_DIRS="$(CURDIR)/.venv/cuda/include"
	@CCACHE_SLOPPINESS=pch_defines,time_macros cmake --build build -j $$(nproc)
	@scripts/link-venv

setup:
	@scripts/setup

demo: build
	torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_gpt.py

test: build
	@scripts/stage lit $(LLVM)/bin/lit -sv test
	@scripts/stage "C++ tests" ctest --test-dir build --output-on-failure -j 2
	@CUDA_VISIBLE_DEVICES= scripts/stage "CPU tests" $(PYTEST)
	@scripts/stage "Emulator, sm_90a" scripts/on-emulator $(PYTEST) -m gpu
	@SHIPLAP_TARGET=sm_80 scripts/stage "Emulator, sm_80" scripts/on-emulator $(PYTEST) -m gpu \
	  test/python/attention/test_gpu_kernels.py test/python/models/test_gpt.py
	@scripts/stage "Oldest PyTorch" scripts/test-oldest-torch

lint: build
	scripts/lint

docs: build
	scripts/generate-reference

wheel: setup
	python -m pip wheel -q --no-deps --no-build-isolation -w dist .

gpu-bundle: build
	scripts/gpu-bundle

sanitize: setup
	scripts/sanitize

clean:
	rm -rf build build-* dist python/shiplap/_native
