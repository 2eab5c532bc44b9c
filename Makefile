# Each target installs and builds whatever it needs first.

LLVM ?= /usr/lib/llvm-22
export SHIPLAP_LLVM_ROOT := $(LLVM)
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.venv/cuda/bin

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
	$(LLVM)/bin/lit -sv test
	ctest --test-dir build --output-on-failure
	CUDA_VISIBLE_DEVICES= python -m pytest -q -n 2
	scripts/on-emulator python -m pytest -q -n 2 -m gpu
	SHIPLAP_TARGET=sm_80 scripts/on-emulator python -m pytest -q -n 2 -m gpu \
	  test/python/attention/test_gpu_kernels.py test/python/models/test_gpt.py
	scripts/test-oldest-torch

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
