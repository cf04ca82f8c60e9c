//! A canary's share of the traffic.

use shared::spec::group::Share;
use shared::spec::traffic::MAX_WEIGHT;

/// The weights of each canary and each old replica that come nearest to `traffic`.
pub fn weights(traffic: Share, canaries: usize, old: usize) -> (u16, u16) {
    let share = f64::from(traffic);
    let (canary, old) = (share / canaries.max(1) as f64, (1.0 - share) / old.max(1) as f64);
    let scaled = |it: f64| (it / canary.max(old) * f64::from(MAX_WEIGHT)).round().max(1.0) as u16;
    (scaled(canary), scaled(old))
}

#[cfg(test)]
mod tests {
    use super::weights;

    #[test]
    fn weights_give_the_share_whatever_the_counts() {
        for (share, canaries, old) in [(0.1, 1, 3), (0.5, 1, 1), (0.05, 2, 40), (0.9, 1, 6)] {
            let (each, other) = weights(share.into(), canaries, old);
            let (own, rest) = (f64::from(each) * canaries as f64, f64::from(other) * old as f64);
            assert!((own / (own + rest) - share).abs() < 0.01, "{share}: {each} and {other}");
        }
        assert_eq!(weights(0.001.into(), 1, 1), (1, 256), "a canary always gets some");
    }
}
