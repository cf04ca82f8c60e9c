//! Seeded damage to good input, for the property tests of parsers. `TIDEWALL_SEED` picks other damage.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::resource::{Resource, setrlimit};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// For the whole test process. A parser that trusts a stated size aborts it.
const MOST_MEMORY: u64 = 1 << 30;

#[rustfmt::skip]
const NUMBERS: [&str; 16] = [
    "0", "1", "-1", "255", "65535", "65536", "2147483647", "4294967295", "4294967296",
    "9223372036854775807", "18446744073709551615", "340282366920938463463374607431768211456",
    "1e308", "0.0000000001", "nan", "inf",
];

#[rustfmt::skip]
const PIECES: [&str; 36] = [
    "", " ", "\n", "\r\n", "\0", "\t", "\u{feff}", "é", "世", "🌊", "İ", "\u{202e}", "\"", "'", "\\", "#",
    "$", "${", "}", "{", "[", "]", "(", "/", "..", ".", "*", "*/", "-", ":", "@", ",", "=", "%", "xn--", "null",
];

fn run_around(bytes: &[u8], at: usize, is_part: fn(&u8) -> bool) -> std::ops::Range<usize> {
    let start = (at..bytes.len()).find(|at| is_part(&bytes[*at])).unwrap_or(at);
    let before = bytes[..start].iter().rev().take_while(|byte| is_part(byte)).count();
    start - before..start + bytes[start..].iter().take_while(|byte| is_part(byte)).count()
}

/// One to three edits, and now and then nothing but noise.
pub fn damaged(sample: &[u8], rng: &mut SmallRng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..*[1, 1, 1, 2, 3].choose(rng).unwrap() {
        let at = rng.random_range(0..=bytes.len());
        let span = at..bytes.len().min(at + rng.random_range(1..20));
        let piece = PIECES.choose(rng).unwrap().as_bytes().to_vec();
        let (range, new) = match rng.random_range(0..32) {
            0..10 => {
                let number = NUMBERS.choose(rng).unwrap().as_bytes().to_vec();
                (run_around(&bytes, at, u8::is_ascii_digit), number)
            }
            10..14 => (run_around(&bytes, at, u8::is_ascii_alphanumeric), piece),
            14..20 => (at..at, piece),
            20..23 => (span, Vec::new()),
            23..25 => (at..at, bytes[span].to_vec()),
            25..28 => (at..span.end.min(at + 1), vec![rng.random()]),
            28 => (at..bytes.len(), Vec::new()),
            29 => (at..at, piece.repeat(3000)),
            30 => (at..at, bytes[span].repeat(300)),
            _ => (0..bytes.len(), (0..rng.random_range(0..64)).map(|_| rng.random()).collect()),
        };
        bytes.splice(range, new);
    }
    bytes
}

fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    let escaped = |key: &str| key.replace('~', "~0").replace('/', "~1");
    for (key, inner) in value.as_object().into_iter().flatten() {
        pointers(inner, format!("{here}/{}", escaped(key)), all);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        pointers(inner, format!("{here}/{index}"), all);
    }
    all.push(here);
}

/// It stays JSON, and mostly of the right shape, so that it gets past the first checks.
fn damaged_json(sample: &[u8], rng: &mut SmallRng) -> Vec<u8> {
    let (mut document, mut all) = (serde_json::from_slice(sample).unwrap(), Vec::new());
    pointers(&document, String::new(), &mut all);
    for _ in 0..rng.random_range(1..=2) {
        let Some(value) = document.pointer_mut(all.choose(rng).unwrap()) else { continue };
        match value {
            Value::Number(_) | Value::Null => {
                *value = serde_json::from_str(NUMBERS.choose(rng).unwrap()).unwrap_or_default()
            }
            Value::String(text) => {
                *text = String::from_utf8_lossy(&damaged(text.as_bytes(), rng)).into_owned()
            }
            Value::Bool(flag) => *flag = !*flag,
            Value::Array(items) if rng.random() => items.extend(items.clone()),
            Value::Array(items) if rng.random() => items.reverse(),
            Value::Array(_) => *value = json!([]),
            Value::Object(fields) => fields.retain(|_, _| rng.random_bool(0.8)),
        }
    }
    document.to_string().into_bytes()
}

/// Also bounds this process's memory.
pub fn rng() -> SmallRng {
    setrlimit(Resource::RLIMIT_DATA, MOST_MEMORY, MOST_MEMORY).unwrap();
    SmallRng::seed_from_u64(std::env::var("TIDEWALL_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

#[track_caller]
fn feed_with(
    damage: fn(&[u8], &mut SmallRng) -> Vec<u8>,
    samples: &[impl AsRef<[u8]>],
    count: usize,
    mut takes: impl FnMut(&[u8]) -> bool,
) {
    let shown = |input: &[u8]| format!("{:.4000}", input.escape_ascii().to_string());
    for sample in samples {
        assert!(takes(sample.as_ref()), "a sample is refused: {}", shown(sample.as_ref()));
    }
    let mut rng = rng();
    for _ in 0..count {
        let input = damage(samples.choose(&mut rng).unwrap().as_ref(), &mut rng);
        let outcome = catch_unwind(AssertUnwindSafe(|| takes(&input)));
        assert!(outcome.is_ok(), "this input has caused a panic: {}", shown(&input));
    }
}

/// `takes` says whether it has accepted its input. It must accept each sample, and never panic.
#[track_caller]
pub fn feed(samples: &[impl AsRef<[u8]>], count: usize, takes: impl FnMut(&[u8]) -> bool) {
    feed_with(damaged, samples, count, takes);
}

#[track_caller]
pub fn feed_text(samples: &[&str], count: usize, mut takes: impl FnMut(&str) -> bool) {
    feed(samples, count, |bytes| takes(&String::from_utf8_lossy(bytes)));
}

#[track_caller]
pub fn feed_json(samples: &[Value], count: usize, takes: impl FnMut(&[u8]) -> bool) {
    let either = |sample: &[u8], rng: &mut SmallRng| {
        if rng.random_bool(0.8) { damaged_json(sample, rng) } else { damaged(sample, rng) }
    };
    feed_with(either, &samples.iter().map(Value::to_string).collect::<Vec<_>>(), count, takes);
}
