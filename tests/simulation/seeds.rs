//! Which seeds run, and what is said when one fails.

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use expect_test::expect_file;

use crate::world::World;

const MOST_FAILURES: usize = 100;
const PROGRESS_EVERY: usize = 1000;

static CHOSEN: LazyLock<Option<RangeInclusive<u64>>> = LazyLock::new(|| {
    let seeds = std::env::var("TIDEWALL_SEEDS").ok()?;
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let number = |text: &str| text.parse().expect("TIDEWALL_SEEDS is SEED or FIRST-LAST");
    Some(number(first)..=number(last))
});

pub fn is_replay() -> bool {
    CHOSEN.as_ref().is_some_and(|seeds| seeds.start() == seeds.end())
}

/// Returns how many ran. It goes on after a failure, so that a long run gives more than one find.
/// The usual seeds must also end with the stores that `tests/recorded/seeds` has under `name`.
pub fn each(name: &str, usual_count: u64, mut run: impl FnMut(u64) -> World) -> usize {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let (mut count, mut failed, mut digests) = (0, Vec::new(), String::new());
    for seed in CHOSEN.clone().unwrap_or(1..=usual_count) {
        match catch_unwind(AssertUnwindSafe(|| run(seed))) {
            Ok(_) if CHOSEN.is_some() => {}
            Ok(world) => digests += &format!("{seed} {}\n", world.store.digest()),
            Err(_) => {
                println!(
                    "seed {seed} has failed. To replay it: make simulate SEEDS={seed} TEST={test}"
                );
                failed.push(seed);
            }
        }
        count += 1;
        if failed.len() == MOST_FAILURES {
            break;
        } else if count % PROGRESS_EVERY == 0 {
            println!("{test}: {count} seeds so far, {} failed", failed.len());
        }
    }
    assert!(failed.is_empty(), "of {count} seeds, these have failed: {failed:?}");
    if CHOSEN.is_none() {
        expect_file![format!("../recorded/seeds/{name}.txt")].assert_eq(&digests);
    }
    println!("{test}: {count} seeds, none failed");
    count
}
