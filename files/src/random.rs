//! Bytes from the operating system's generator.

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has a random number generator");
    bytes
}

pub fn random_bits() -> u64 {
    u64::from_le_bytes(random_bytes())
}
