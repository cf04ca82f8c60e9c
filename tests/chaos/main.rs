//! The fault campaign: real daemons, HAProxy and etcd on hosts in the test's own network namespaces,
//! under load and continuous change, while daemons are killed and paused and links are cut.
//!
//! `TIDEWALL_CHAOS_SECONDS` sets its length, `TIDEWALL_SEED` the order of the faults, and
//! `TIDEWALL_CHAOS_STORE=sqlite` runs one coordinator instead of three on etcd. `volumes` is a second
//! campaign with the same settings, about a persistent service's data.

mod changes;
mod daemons;
mod faults;
mod http2;
mod report;
mod site;
mod traffic;
mod volumes;

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use kit::network::Network;
use site::{Site, Store};

const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// Two campaigns at once would slow each other down, and mix their reports.
static TURN: Mutex<()> = Mutex::new(());

fn setting<T: std::str::FromStr>(name: &str, usual: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}"));
    std::env::var(name).map_or(usual, parse)
}

/// Builds a site, and gives `campaign` that, its seed and its length.
fn on_a_site(usual_seconds: u64, campaign: impl FnOnce(&Site, u64, Duration) + Send) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(network) = Network::new(site::HOST_COUNT) else { return };
    let length = Duration::from_secs(setting("TIDEWALL_CHAOS_SECONDS", usual_seconds)).min(LONGEST);
    let (seed, store) = (setting("TIDEWALL_SEED", 1), setting("TIDEWALL_CHAOS_STORE", Store::Etcd));
    let binary = setting("TIDEWALL_BINARY", env!("CARGO_BIN_EXE_tidewall").to_owned());
    println!("{length:?} on {store:?}, with TIDEWALL_SEED={seed}");

    network.host(site::OPERATOR).within(|| {
        let site = Site::new(&network, binary, store);
        site.while_tended(|| {
            site.build();
            campaign(&site, seed, length);
        });
    });
}

#[test]
fn faults_of_the_control_plane_fail_no_request_and_lose_no_change() {
    if !std::path::Path::new(http2::NODE).exists() {
        return kit::skip("Node.js, which `make test` installs");
    }
    on_a_site(40, |site, seed, length| {
        changes::deploy_the_first_version(site);
        let reloads = changes::reloads_of_edges(site);
        let end = Instant::now() + length;
        let (requests, spells, mut changes) = thread::scope(|scope| {
            let load = traffic::Load::start(scope, site);
            let faults = scope.spawn(|| faults::inflict(site, seed, end));
            let changes = changes::make(site, end);
            let spells = faults.join().unwrap();
            changes::await_convergence(site);
            (load.finish(), spells, changes)
        });
        changes.look_for_losses(site);
        changes.count_reloads(site, reloads);
        report::judge(site, &requests, &spells, &changes);
    });
}
