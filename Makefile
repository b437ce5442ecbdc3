# Each target sets up the environment that it needs. The library and the demo run on any Python from 3.14 on,
# but the tests need Ray, h5py and ale-py, which have no builds for 3.15.
PYTHON ?= python3
TEST_PYTHON ?= python$(shell cat .python-version)
NEWEST_PYTHON ?= python3.15
DEMO_VENV ?= .venv-demo
VENV ?= .venv
LEROBOT_VENV ?= .venv-lerobot
LOWEST_VENV ?= .venv-lowest
# One more than the usual two cores, since many tests wait for the disk or for a child.
PARALLEL = -n 3 --dist loadgroup --no-loadscope-reorder
# The core's tests, which need none of the extras.
CORE_TESTS = tests/storage tests/sampling tests/editing
# Where the core's tests are repeated in other surroundings, these long ones would show nothing new.
SHORTER = -k "not ctrl_c and not missing_sync and not (test_crashes and blobs)"

.PHONY: demo test test-bindfs test-checked test-lerobot test-lowest test-portable test-windows test-arm64 lint

demo: $(DEMO_VENV)/installed
	$(DEMO_VENV)/bin/python examples/demo.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest $(PARALLEL) $(PYTEST_ARGS)

# Kernels that test each load and store against the live maps and arrays.
test-checked: $(VENV)/installed
	DISKREPLAY_CHECKED=1 $(VENV)/bin/python -m pytest $(PARALLEL) tests/storage/test_twin.py \
		tests/health/test_damage.py tests/sampling/test_large_batches.py -k "not impostors and not random" $(PYTEST_ARGS)

# On the newest Python, with the lowest declared version of each dependency.
test-lowest: $(LOWEST_VENV)/installed
	$(LOWEST_VENV)/bin/python -m pytest $(PARALLEL) $(SHORTER) $(CORE_TESTS) $(PYTEST_ARGS)

# bindfs keeps a deleted file for as long as it is open, as NFS does.
test-bindfs: $(VENV)/installed
	$(VENV)/bin/python tests/support/bindfs.py $(PARALLEL) $(SHORTER) $(CORE_TESTS) $(PYTEST_ARGS)

# Linux made to look like other systems: without its own calls at 16 kB pages, and with them at 64 kB.
test-portable: $(VENV)/installed
	PYTHONPATH=$(CURDIR)/tests/support/other_system TEST_WITHOUT_LINUX=1 TEST_PAGE_KB=16 \
		$(VENV)/bin/python -m pytest $(PARALLEL) $(SHORTER) $(CORE_TESTS) tests/system $(PYTEST_ARGS)
	PYTHONPATH=$(CURDIR)/tests/support/other_system TEST_PAGE_KB=64 \
		$(VENV)/bin/python -m pytest $(PARALLEL) --ignore tests/storage/test_crashes.py tests/storage tests/system $(PYTEST_ARGS)

# Windows' Python under Wine, and ARM64's under QEMU. The script installs what they need.
test-windows:
	PYTHON=$(PYTHON) tests/support/emulate.sh windows -m pytest @tests/portable.txt $(PYTEST_ARGS)
	PYTHON=$(PYTHON) tests/support/emulate.sh windows examples/demo.py

test-arm64:
	PYTHON=$(PYTHON) tests/support/emulate.sh arm64 -m pytest --timeout=3600 \
		tests/storage/test_twin.py tests/storage/test_format.py $(PYTEST_ARGS)

# Beside the real LeRobot, which brings a PyTorch of its own.
test-lerobot: $(LEROBOT_VENV)/installed
	HF_HUB_OFFLINE=1 $(LEROBOT_VENV)/bin/python -m pytest tests/real_lerobot $(PYTEST_ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(DEMO_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@

# uv, since pip searches for minutes for versions of the S3 clients that agree.
$(VENV)/installed: pyproject.toml
	$(TEST_PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV) --editable ".[test]"
	tests/support/install_cpprb.sh $(VENV)/bin/python
	touch $@

# PYENV_VERSION makes pyenv, where it is used, offer another Python than that of .python-version.
$(LOWEST_VENV)/installed: $(VENV)/installed
	PYENV_VERSION=3.15 $(NEWEST_PYTHON) -m venv --clear $(LOWEST_VENV)
	$(VENV)/bin/uv pip install --quiet --python $(LOWEST_VENV) --compile-bytecode --resolution lowest-direct --editable .
	$(VENV)/bin/uv pip freeze --quiet --python $(LOWEST_VENV) --exclude-editable > $(LOWEST_VENV)/pins.txt
	$(VENV)/bin/uv pip install --quiet --python $(LOWEST_VENV) --constraint $(LOWEST_VENV)/pins.txt \
		gymnasium ml_dtypes pillow pytest pytest-timeout pytest-xdist scipy
	touch $@

$(LEROBOT_VENV)/installed: pyproject.toml $(wildcard tests/real_lerobot/requirements*.txt)
	$(TEST_PYTHON) -m venv --clear $(LEROBOT_VENV)
	$(LEROBOT_VENV)/bin/pip install --quiet uv
	$(LEROBOT_VENV)/bin/uv pip install --quiet --python $(LEROBOT_VENV) --editable ".[lerobot]" \
		--requirements tests/real_lerobot/requirements.txt
	$(LEROBOT_VENV)/bin/uv pip install --quiet --python $(LEROBOT_VENV) --target $(LEROBOT_VENV)/lerobot-v2 \
		--no-deps --requirements tests/real_lerobot/requirements-v2.txt
	touch $@
