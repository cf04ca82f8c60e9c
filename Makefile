.PHONY: demo test lint bench simulate haproxies

## Starts a fleet, deploys an example, updates it under load, and counts the requests.
demo:
	@scripts/install-packages build-essential haproxy python3
	cargo build --locked
	@cargo run --locked --quiet --package tidewall-test-kit --example demo -- $${CARGO_TARGET_DIR:-target}/debug/tidewall

## Runs every test.
test: haproxies
	@scripts/install-packages build-essential haproxy nginx python3 python3-venv curl strace iproute2
	@scripts/install-moto target/moto
	cargo test --locked --workspace --no-fail-fast

## Checks the scripts and the Python example, and that no second TLS library has crept in.
lint:
	@scripts/install-packages shellcheck mypy pyflakes3
	shellcheck .ci/run scripts/*
	pyflakes3 examples
	/usr/bin/mypy --strict --cache-dir target/mypy examples/hello/app/server.py examples/provider/pool.py
	! cargo tree --locked --workspace --prefix none | grep -E '^(aws-lc-sys|openssl-sys) '

## Measures the figures in docs/performance.md. Run it on an otherwise idle machine.
bench: haproxies
	@scripts/install-packages build-essential haproxy
	cargo bench --locked --bench figures

## A longer run of the seeded simulation.
SEEDS ?= 1-10000
simulate:
	TIDEWALL_SEEDS=$(SEEDS) cargo test --locked --release --test simulation

## Unpacks every supported HAProxy branch into target/haproxy.
haproxies:
	@scripts/install-packages patchelf
	@scripts/unpack-haproxies target/haproxy
