//! Repeated timings, and how they are printed.

use std::fmt;
use std::time::{Duration, Instant};

/// In order of length.
pub struct Times(Vec<Duration>);

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort();
        Self(times)
    }
}

impl Times {
    fn millis_at(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share).round() as usize].as_secs_f64() * 1000.0
    }

    pub fn median(&self) -> f64 {
        self.millis_at(0.5)
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, p90, p99, most] =
            [0.0, 0.5, 0.9, 0.99, 1.0].map(|it| self.millis_at(it));
        write!(f, "median {median:.2} ms (least {least:.2}, p90 {p90:.2}, ")?;
        if self.0.len() >= 100 {
            write!(f, "p99 {p99:.2}, ")?;
        }
        write!(f, "most {most:.2}; {} runs)", self.0.len())
    }
}

pub fn report(what: &str, times: Times) {
    println!("{what}: {times}");
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// Asks often enough to add little to a short time, and seldom enough to take little from a long one.
#[track_caller]
pub fn poll(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(300), "it never came to hold");
        std::thread::sleep(Duration::from_micros(100) + began.elapsed() / 200);
    }
}
