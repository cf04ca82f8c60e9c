.PHONY: deb test-arm64 test-debian test-kernel test-tools hosts demo playground test check record lint bench simulate endurance safeguards chaos haproxies programs released samples

## Starts a fleet, deploys an example, updates it under load, and counts the requests.
demo:
	@scripts/install-packages build-essential haproxy python3
	cargo build --locked
	@cargo run --locked --quiet --package tidewall-test-kit --example demo -- $${CARGO_TARGET_DIR:-target}/debug/tidewall

## Runs every test. Most wait for daemons much of the time, so more run at once than there are cores.
TEST_THREADS ?= 4
test: haproxies hosts playground programs released test-tools
	RUST_TEST_THREADS=$(TEST_THREADS) cargo test --locked --workspace --no-fail-fast

## Installs the programs that the tests run.
test-tools:
	@scripts/install-packages build-essential haproxy nginx python3 python3-venv curl strace iproute2 pebble
	@scripts/install-packages chromium chromium-driver lintian
	@scripts/install-packages nftables tcpdump wireguard-go wireguard-tools
	@scripts/install-packages prometheus libfaketime etcd-server etcd-client
	@scripts/install-packages docker-registry busybox-static postgresql redis-server python3-psycopg2 python3-redis
	@scripts/install-packages gunicorn python3-django python3-celery nodejs node-ws rsync acl attr restic btrfs-progs
	@scripts/install-conda-packages target/seaweedfs seaweedfs=4.18
	@scripts/install-conda-packages target/buildx docker-buildx=0.34.1
	@command -v docker >/dev/null || scripts/install-packages docker.io
	@scripts/install-moto target/moto
	@scripts/install-python-packages target/validators openapi-spec-validator==0.9.0
	@scripts/install-python-packages target/grpc grpcio==1.76.0 grpcio-health-checking==1.76.0 protobuf==6.33.1

## For use between commits: formatting, layers, clippy, and the tests that start no daemon and take seconds.
QUICK_TESTS = authority costs diff fleet_file groups parsers placement recorded reviews upkeep
check:
	cargo fmt --all --check
	scripts/check-layers
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo test --locked --workspace --lib --bins $(QUICK_TESTS:%=--test %)
	cargo test --locked --workspace --test simulation -- plans:: random_changes

## Writes the files in tests/recorded again. Read the diff before you commit it.
record:
	UPDATE_EXPECT=1 cargo test --locked --workspace --test simulation -- plans:: random_ adopting_a_fleet ending_a_hold
	UPDATE_EXPECT=1 cargo test --locked --workspace --bin tidewall --test recorded recorded

## Checks the layers, the scripts, the Python example and the web pages, and that no second TLS library has crept in.
lint:
	@scripts/install-packages shellcheck mypy pyflakes3 python3-typeshed lua-check
	scripts/check-layers
	shellcheck .ci/run $(filter-out scripts/check-layers,$(wildcard scripts/*)) packaging/installer packaging/p* cli/up/probe.sh examples/stack/build-images examples/stack/app/start-postgres tests/e2e/real_programs/build-ledger-image tests/e2e/workloads/compose/images/build tests/e2e/workloads/compose/images/*/usr/bin/*
	scripts/remove-safeguards --check
	luacheck --quiet --std lua53 --read-globals core act Map -- planner/src/proxy/render/queue.lua
	pyflakes3 scripts/check-layers examples tests/e2e
	/usr/bin/mypy --strict --cache-dir target/mypy scripts/check-layers examples/hello/app/server.py examples/provider/pool.py examples/stack/app/shop.py
	@scripts/install-conda-packages target/biome biome=2.4.10
	target/biome/bin/biome ci --error-on-warnings
	! cargo tree --locked --workspace --prefix none | grep -E '^(aws-lc-sys|openssl-sys) '

## Builds a static page that runs the planner in the browser.
playground:
	@scripts/install-packages build-essential
	scripts/build-playground target/playground
	@echo "To try it: python3 -m http.server --bind 127.0.0.1 --directory target/playground"

## Measures the figures in docs/performance.md. Run it as root, on an otherwise idle machine.
bench: haproxies hosts
	@scripts/install-packages build-essential haproxy iproute2 wrk rsync btrfs-progs e2fsprogs
	@scripts/install-packages busybox-static
	@command -v docker >/dev/null || scripts/install-packages docker.io
	@scripts/install-conda-packages target/peers nomad=1.11.3 traefik=3.7.1
	cargo build --locked --release
	TIDEWALL_BINARY=$$(realpath $${CARGO_TARGET_DIR:-target}/release/tidewall) \
		cargo bench --locked --profile optimised --bench figures -- $(ONLY)

## A thousand changes of each kind under load, where `make test` has a hundred.
endurance: haproxies
	@scripts/install-packages build-essential haproxy gunicorn
	TIDEWALL_HUNDREDS=10 cargo test --locked --workspace --test e2e -- --test-threads 1 endurance:: a_sqlite_application

## A longer run of the seeded simulation. With one seed, it tells all that happens.
SEEDS ?= 1-10000
TEST ?= random_changes
simulate:
	TIDEWALL_SEEDS=$(SEEDS) cargo test --locked --profile optimised --test simulation -- $(TEST) --nocapture

## Removes each main safeguard in turn from a copy of the source. The simulation must catch it.
safeguards:
	scripts/remove-safeguards

## The two fault campaigns, for MINUTES each, on real daemons in network namespaces. It needs root.
MINUTES ?= 30
chaos:
	@scripts/install-packages build-essential haproxy iproute2 etcd-server nodejs rsync restic nftables wireguard-go wireguard-tools
	CI=1 TIDEWALL_CHAOS_SECONDS=$$((60 * $(MINUTES))) cargo test --locked --profile optimised --test chaos -- --nocapture

## Builds the Debian package, in target/deb. With ARCH=arm64 on an amd64 machine, it cross-builds.
ARCH ?= $(shell dpkg --print-architecture)
PROFILE ?= release
deb:
	@scripts/install-packages build-essential
	@binary=$$(scripts/build-for $(ARCH) $(PROFILE)) && scripts/build-deb "$$binary" target/deb

## Runs the tests of installed hosts on another release of Debian. It needs root.
DEBIAN ?= trixie
test-debian: released test-tools
	@$(MAKE) --no-print-directory hosts TIDEWALL_DEBIAN=$(DEBIAN)
	CI=1 TIDEWALL_DEBIAN=$(DEBIAN) cargo test --locked --workspace --test e2e -- --test-threads 2 installed::$(ONLY)

## Boots Debian's own kernel under QEMU, for its WireGuard, nftables and cgroup v2, and for power cuts. It needs root, on amd64.
KERNEL ?= bookworm
test-kernel:
	@scripts/install-packages build-essential debootstrap debian-archive-keyring qemu-system-x86 e2fsprogs iproute2 openssh-client curl
	@TIDEWALL_DEBIAN=$(KERNEL) MORE_PACKAGES=linux-image-cloud-amd64,udev,e2fsprogs,openssh-server scripts/bootstrap-host target/kernel-$(KERNEL)
	TIDEWALL_KERNEL_ROOT=target/kernel-$(KERNEL) cargo test --locked --workspace --test kernel -- --ignored --nocapture

## Cross-builds the package for arm64, checks it with lintian, and runs its binary under QEMU.
test-arm64:
	@scripts/install-packages build-essential lintian qemu-user
	@binary=$$(scripts/build-for arm64 $(PROFILE)) && package=$$(scripts/build-deb "$$binary" target/deb) && \
		scripts/check-arm64 "$$package"

## Makes the Debian roots that the tests of the package and of `up` boot, and an apt repository for the second.
hosts:
	@scripts/install-packages debootstrap debian-archive-keyring systemd-container dpkg-dev
	@scripts/bootstrap-host target/host$(TIDEWALL_DEBIAN:%=-%)
	@scripts/bootstrap-blank-host target/blank-host$(TIDEWALL_DEBIAN:%=-%)
	@scripts/install-packages busybox-static
	@scripts/unpack-packages target/docker docker.io

## Unpacks every supported HAProxy branch into target/haproxy.
haproxies:
	@scripts/install-packages patchelf
	@scripts/unpack-haproxies target/haproxy

## Unpacks the programs of the tests' Compose stacks into target/programs.
programs:
	@scripts/install-packages busybox-static
	@scripts/unpack-packages target/programs/nginx nginx
	@scripts/unpack-packages target/programs/mariadb mariadb-server-core mariadb-client-core
	@scripts/unpack-packages target/programs/wordpress php-fpm php-mysql wordpress wordpress-theme-twentytwentythree
	@scripts/unpack-packages target/programs/python python3-django gunicorn python3-celery python3-redis python3-psycopg2
	@scripts/unpack-packages target/programs/postgres postgresql
	@scripts/unpack-packages target/programs/redis redis-server
	@scripts/unpack-packages target/programs/prometheus prometheus prometheus-node-exporter

## Builds the released commit as target/released/tidewall, for the test that upgrades a fleet of it.
released:
	@scripts/install-packages build-essential git
	@scripts/build-release target/released

## Has the released binary write a sample of each stored format, into a folder that must be new. It needs Docker.
SAMPLES ?= tests/formats/v1
samples: released
	@scripts/install-packages haproxy busybox-static curl docker-registry etcd-server etcd-client jq openssl pebble sqlite3
	scripts/write-samples target/released/tidewall $(SAMPLES)
