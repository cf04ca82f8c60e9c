//! The figures in docs/performance.md. `cargo bench --bench figures -- WORD` runs those that match.

mod failover;
mod fleet;
mod placement;
mod routes;

use std::time::Duration;

const BINARY: &str = env!("CARGO_BIN_EXE_tidewall");

fn main() {
    let only =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let figures: [(&str, fn()); _] = [
        ("scale", fleet::scale_to_traffic),
        ("memory", fleet::idle_memory),
        ("failover", failover::leader_to_leader),
        ("placement", placement::place_and_drain),
        ("shrink", placement::scale_down_pass),
        ("diff", routes::diff_of_one_change),
        ("route", routes::route_edit_to_traffic),
    ];
    for (_, measure) in figures.iter().filter(|(name, _)| name.contains(&only)) {
        measure();
    }
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let at = |share: f64| {
        times[((times.len() - 1) as f64 * share).round() as usize].as_secs_f64() * 1000.0
    };
    println!(
        "{what}: median {:.3} ms, p90 {:.3} ms, max {:.3} ms ({} runs)",
        at(0.5),
        at(0.9),
        at(1.0),
        times.len()
    );
}
