//! The figures in docs/performance.md. `cargo bench --bench figures -- WORD` runs those that match.

mod api;
mod artifact;
mod disk;
mod failover;
mod fleet;
mod image;
mod mesh;
mod pause;
mod peers;
mod placement;
mod process;
mod queue;
mod routes;
mod scale;
mod standby;
mod throughput;
mod times;

use std::sync::LazyLock;

/// `make bench` names the release build, so that the harness need not be built like one.
static BINARY: LazyLock<String> = LazyLock::new(|| {
    std::env::var("TIDEWALL_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_tidewall").into())
});

fn main() {
    let only =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let figures: [(&str, fn()); _] = [
        ("peers", peers::side_by_side),
        ("large", scale::large_fleet),
        ("artifact", artifact::large_artifact),
        ("image", image::one_line_change),
        ("throughput", throughput::against_hand_written),
        ("mesh", mesh::with_and_without),
        ("queue", queue::pause_and_capacity),
        ("migration", queue::pause_of_a_migration),
        ("standby", standby::pause_of_a_move),
        ("replica", fleet::scale_to_traffic),
        ("memory", fleet::idle_memory),
        ("failover", failover::leader_to_leader),
        ("placement", placement::place_and_drain),
        ("shrink", placement::scale_down_pass),
        ("diff", routes::diff_of_one_change),
        ("route", routes::new_route_to_traffic),
        ("churn", routes::memory_under_churn),
    ];
    for (_, measure) in figures.iter().filter(|(name, _)| name.contains(&only)) {
        measure();
    }
}
