//! What a restless operator asks for.

use rand::Rng;
use rand::rngs::SmallRng;

use shared::plan::Intent;

const SERVICES: [&str; 4] = ["api", "db", "jobs", "web"];

pub fn random_intent(rng: &mut SmallRng) -> Intent {
    let service = SERVICES[rng.random_range(0..SERVICES.len())].parse().unwrap();
    let nodes = kit::model::names(&format!("host-{}", rng.random_range(1..=3)));
    match rng.random_range(0..17) {
        10..12 => Intent::Drain { nodes, stop_persistent: rng.random(), destinations: Vec::new() },
        12..14 => Intent::Uncordon { nodes },
        14 => Intent::Cordon { nodes },
        15..17 => Intent::Rebalance { max_moves: rng.random_bool(0.3).then_some(1) },
        0..2 => Intent::Scale { service, count: rng.random_range(1..7) },
        2..4 => Intent::Restart { service },
        4 => Intent::Remove { service },
        _ => {
            let chosen: Vec<_> = SERVICES.iter().filter(|_| rng.random_bool(0.5)).collect();
            let text: String = chosen.into_iter().map(|name| table(name, rng)).collect();
            let file = kit::model::file(&text);
            Intent::Apply { file, prune: rng.random_bool(0.2) }
        }
    }
}

/// The command says how the program behaves. No drain ever reaches its limit.
fn table(name: &str, rng: &mut SmallRng) -> String {
    let behaviour =
        ["crashes", "hangs", "crashes-in-slot-2"].get(rng.random_range(0..12)).unwrap_or(&"works");
    let replicas =
        if rng.random_bool(0.1) { "\"global\"".into() } else { rng.random_range(1..5).to_string() };
    let traffic = match name { "db" => "volumes.data = \"data\"".into(),
        "jobs" => "port = false\nhealth = { command = [\"true\"], min_uptime = \"1s\" }\nupdate.unavailable = 1".into(),
        _ => format!("route = \"{name}-{}.test\"", rng.random_range(0..2)),
    };
    format!(
        "[service.{name}]\ncommand = [\"{behaviour}\", {}]\nreplicas = {replicas}\ncpu = {}\ndrain = \"1d\"\n\
         update.surge = {}\nupdate.deadline = \"60s\"\n{traffic}\n",
        rng.random_range(0..3),
        [0.25, 0.5, 1.0, 1.5][rng.random_range(0..4)],
        rng.random_range(1..3),
    )
}
