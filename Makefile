# Each target sets up a virtual environment of its own, .venv-<name>, the first time it runs.
#
#   make demo   a pretrained model on our kernels; ARGS='"a query" --sentence "a sentence"'
#               or, for ResNet-50, ARGS='--model resnet50 photo.jpg'
#   make test   the tests; ARGS goes to pytest
#   make test-engine ENGINE=cuda   the tests of results, with every call on cuda or opencl
#   make soak   a long hunt for wrong answers, crashes and leaks; ARGS goes to tests/soak.py
#   make lint   style, types and import layers
#   make race   the race against oneDNN; ARGS goes to benchmarks/race.py
#   make chart  draw docs/race.svg from the last race, or from the files in RESULTS
#   make clean  remove the environments and all else that these targets made

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$name && exit; done; echo python3)
ONEDNN_LIBRARY ?= $(CURDIR)/.onednn/lib/libdnnl.so
ONEDNN_PACKAGE := onednn=3.13.4=omp*
ENGINE ?= cuda
RESULT_TESTS := reorder matmul sparse_matmul reduction softmax layer_norm eltwise binary \
	concat_sum post_ops random_attributes quantize low_precision grouped_matmul packed_weights \
	known_answers convolution pooling channel_norms resampling prelu_shuffle attention rnn \
	backward backward_products tensor_cores
RESULTS ?= build/race.json

.PHONY: help demo test test-engine soak lint race onednn chart clean
.PRECIOUS: .venv-%/ready

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

demo: .venv-demo/ready
	.venv-demo/bin/primforge demo $(ARGS)

# All the generated cases would take about ten minutes on two slow cores.
test: .venv-test/ready
	PRIMFORGE_TEST_EXAMPLES=$${PRIMFORGE_TEST_EXAMPLES:-0.7} \
		.venv-test/bin/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-engine: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(ENGINE)]'
	PRIMFORGE_TEST_ENGINE=$(ENGINE) PRIMFORGE_TEST_REQUIRE=$(ENGINE) .venv-test/bin/python \
		-m pytest --numprocesses=auto --dist=worksteal $(RESULT_TESTS:%=tests/test_%.py) $(ARGS)

soak: .venv-test/ready
	.venv-test/bin/python -m tests.soak $(ARGS)
	.venv-test/bin/python benchmarks/load.py

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy src
	.venv-dev/bin/lint-imports

# oneDNN needs the C++ library that lies beside it, and NumPy would load the system's first.
race: .venv-benchmarks/ready onednn
	library="$(ONEDNN_LIBRARY)"; ONEDNN_LIBRARY="$$library" \
	LD_LIBRARY_PATH="$${library%/*}$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
	.venv-benchmarks/bin/python benchmarks/race.py --json build/race.json $(ARGS)

onednn:
	@test -e "$(ONEDNN_LIBRARY)" && exit; \
	if [ "$(origin ONEDNN_LIBRARY)" != file ]; then \
		echo "ONEDNN_LIBRARY names $(ONEDNN_LIBRARY), which does not exist." >&2; exit 1; fi; \
	installer=$$(command -v micromamba || command -v mamba || command -v conda) || { \
		echo "The race needs oneDNN 3 built with OpenMP. Install micromamba or conda, which" \
			"can fetch it, or set ONEDNN_LIBRARY to the path of your libdnnl.so." >&2; exit 1; }; \
	"$$installer" create --yes --quiet --prefix "$(CURDIR)/.onednn" \
		--override-channels --channel conda-forge '$(ONEDNN_PACKAGE)'

chart: .venv-benchmarks/ready
	.venv-benchmarks/bin/python benchmarks/chart.py $(RESULTS) --output docs/race.svg

clean:
	rm -rf .venv-* .onednn build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache \
		.ruff_cache

# The environment's name is that of the extra that it installs.
.venv-%/ready: pyproject.toml
	@$(PYTHON) -c '$(NEW_ENOUGH)' 2>/dev/null || { \
		echo "primforge needs Python 3.11 or later, and $(PYTHON) is" \
			"$$($(PYTHON) --version 2>/dev/null || echo older or missing)." \
			"Install a newer one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; exit 1; }
	@test -x .venv-$*/bin/pip || $(PYTHON) -m venv --clear .venv-$* || { \
		echo "Python could not make a virtual environment." \
			"On Debian and Ubuntu, install the package python3-venv." >&2; exit 1; }
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
