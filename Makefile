PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: run test test-quick test-vm lint bench chaos generate record-state format lock tools compiled dist

# Start a control plane and this host's worker. ARGS go to `rewarm up`, as in ARGS=--demo.
run: compiled
	@"$(BIN)/python" scripts/fetch_tools.py grpcurl runsc busybox-static
	@mkdir -p .tools/rootfs
	@exec "$(BIN)/rewarm" up --allow-path .tools/rootfs $(ARGS)

test: lint tools compiled
	"$(BIN)/pytest" -n 4 --dist worksteal $(ARGS)

# The tests for the inner loop, which start no sandbox and share one server.
test-quick: tools compiled
	"$(BIN)/pytest" -n 4 --dist worksteal -m "not slow" $(ARGS)

# Run the systemd units in an emulated VM, or else the tests that ARGS name.
test-vm: tools compiled
	@"$(BIN)/python" scripts/fetch_tools.py mmdebstrap ssh
	"$(BIN)/python" -m tests.vm $(ARGS)

lint: .venv/ready
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/buf" format --diff --exit-code
	"$(BIN)/python" scripts/generate.py --check
	"$(BIN)/python" scripts/api_docs.py --check
	"$(BIN)/python" scripts/flag_docs.py --check

bench: tools compiled
	@"$(BIN)/python" scripts/fetch_tools.py wrk qemu-10
	"$(BIN)/python" -m benchmarks $(ARGS)

chaos: tools compiled
	"$(BIN)/python" -m tests.chaos $(ARGS)

generate: .venv/ready
	"$(BIN)/python" scripts/generate.py
	"$(BIN)/python" scripts/api_docs.py
	"$(BIN)/python" scripts/flag_docs.py

record-state: tools
	"$(BIN)/python" -m tests.promises.recording

format: .venv/ready
	"$(BIN)/ruff" format
	"$(BIN)/buf" format --write

# Build the sdist, and a wheel that has init for amd64 and arm64.
dist: .venv/ready
	"$(BIN)/python" -m hatchling build --target sdist
	REWARM_RELEASE=1 "$(BIN)/pip" wheel --no-deps --wheel-dir dist .

lock:
	"$(BIN)/uv" pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

tools: .venv/ready
	@"$(BIN)/python" scripts/fetch_tools.py grpcurl redis-server redis-cli redis-server-7.0 \
		valkey-server etcd kube-apiserver weed runsc runsc-20221219 runsc-20240729 \
		busybox-static docker-registry skopeo umoci podman catatonit runc nft ip \
		promtool chromium python-3.11 python-3.13 python-e2b mke2fs qemu-system-x86_64 vmlinuz

# The tests start thousands of processes. Under PYTHONDONTWRITEBYTECODE each would compile the source.
compiled: .venv/ready
	@"$(BIN)/python" worker/init/build.py
	@"$(BIN)/python" -m compileall -q rewarm controlplane worker agent

.venv/ready: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Rewarm needs Python 3.11 or newer: name one, as in make PYTHON=python3.11")'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-deps --requirement requirements.lock
	"$(BIN)/pip" install --quiet --no-deps --editable .
	touch $@
