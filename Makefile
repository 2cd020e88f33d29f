# make demo   build, train the DDP example on two ranks, and compare with a peer
# make test   build and run the tests (TEST_ARGS go to pytest)
# make lint   run the linters
# make prediction   print what the cost model expects of eight GPUs on NVLink
# make flashinfer   download FlashInfer and build its all-reduce and all-to-all, as peers for python -m benchmarks
#
# The first three use PYTHON, or else the active Python if it has torch, and then build in place and
# install nothing into it. Otherwise they create .venv. They compile kernels for this machine's GPUs;
# for others, set CUDAARCHS, such as "80;90".

HAS_TORCH = import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))
ifndef PYTHON
PYTHON := $(shell for p in python python3; do $$p -c '$(HAS_TORCH)' 2>/dev/null && command -v $$p && break; done)
endif
ifeq ($(PYTHON),)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/ready
endif

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
export OMP_NUM_THREADS ?= 1
export CUDAARCHS ?= native

.PHONY: build demo test lint prediction flashinfer clean

build: $(ENVIRONMENT)
	@$(PYTHON) -c '$(HAS_TORCH)' || { echo "$(PYTHON) has no torch; install it, or leave PYTHON unset" >&2; exit 1; }
	$(PYTHON) setup.py -q egg_info build_ext --inplace $(BUILD_ARGS)

# PYTHONPATH is repeated so that the command, as make prints it, works when pasted.
demo: build
	PYTHONPATH="$(PYTHONPATH)" $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/ddp_transformer.py
	$(PYTHON) -m torch_mscc bench --ranks 2 --sizes 1K,256K,32M --compare

# A Python without pytest gets a copy under build/, which alone needs the network.
test: export PYTHONPATH := $(PYTHONPATH):$(CURDIR)/build/pytest
test: build
	@$(PYTHON) -c 'import pytest' 2>/dev/null || $(PYTHON) -m pip install -q --target build/pytest pytest
	$(PYTHON) -m pytest $(TEST_ARGS)

lint: build
	$(PYTHON) .ci/lint.py

prediction:
	@mkdir -p build
	@$(CC) -I. -Icsrc -Icsrc/include -D_GNU_SOURCE -o build/prediction benchmarks/prediction.c \
		csrc/base/dtypes.c $(addprefix csrc/select/,algorithm_table.c context.c cost_model.c selection.c signature.c)
	@build/prediction

flashinfer: DATA = build/flashinfer/wheel/flashinfer/data
flashinfer: TRTLLM = $(DATA)/csrc/nv_internal
flashinfer:
	$(PYTHON) -m pip install -q --no-deps --no-compile --upgrade --target build/flashinfer/wheel flashinfer-python==0.7.8
	nvcc -std=c++17 -O3 -use_fast_math -DNDEBUG -arch=sm_90a --expt-relaxed-constexpr -w -shared -Xcompiler -fPIC \
		-DFLASHINFER_ENABLE_F16 -DFLASHINFER_ENABLE_BF16 -DFLASHINFER_ENABLE_FP8_E4M3 -DFLASHINFER_ENABLE_FP8_E5M2 \
		-I$(DATA)/include -I$(DATA)/spdlog/include benchmarks/flashinfer.cu -o build/flashinfer/flashinfer.so
	nvcc -std=c++17 -O3 -use_fast_math -DNDEBUG -arch=sm_90a --expt-relaxed-constexpr -w -shared -Xcompiler -fPIC \
		-DENABLE_BF16 -DENABLE_FP8 -DFLASHINFER_ENABLE_BF16 -DFLASHINFER_ENABLE_FP8_E4M3 \
		-I$(DATA)/include -I$(DATA)/cutlass/include -I$(TRTLLM) -I$(TRTLLM)/include \
		benchmarks/flashinfer_moe.cu $(TRTLLM)/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu \
		$(addprefix $(TRTLLM)/cpp/common/,envUtils.cpp logger.cpp stringUtils.cpp tllmException.cpp) -o build/flashinfer/flashinfer_moe.so
	rm -r build/flashinfer/wheel

clean:
	rm -rf build dist torch_mscc.egg-info torch_mscc/include torch_mscc/lib torch_mscc/src

.venv/ready:
	python3 -m venv .venv
	.venv/bin/python -m pip install "torch>=2.11" "setuptools>=64" numpy pytest
	touch $@
