//! Paces a change that concerns thousands of nodes: how many wanted sets are in memory at once, and
//! how often the answers are planned.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::Moment;

const MOST_AT_ONCE: usize = 500;
/// A call stops counting after this long, so that slow nodes cannot delay the others.
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(10);
/// Each round visits every wait of the change, so while sets queue, their answers share rounds.
const GATHERING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Pacing {
    /// When each call that counts began.
    calls: BTreeMap<NodeId, Moment>,
    /// Whether a set had to wait in the last round.
    has_backlog: bool,
    /// From when a set first has to wait until the calls have ended.
    wave: Option<Wave>,
}

struct Wave {
    /// Services whose replicas have become ready.
    postponed: BTreeSet<ServiceName>,
    ends_by: Moment,
}

impl Pacing {
    pub fn begin_round(&mut self, now: Moment) {
        self.has_backlog = false;
        self.calls.retain(|_, began| now < *began + PATIENCE);
    }

    /// Counts the call, unless there are too many.
    pub fn admits(&mut self, node: NodeId, now: Moment) -> bool {
        if self.calls.len() >= MOST_AT_ONCE {
            let ends_by = now + LONGEST_POSTPONEMENT;
            self.wave.get_or_insert_with(|| Wave { postponed: BTreeSet::new(), ends_by });
            self.has_backlog = true;
            return false;
        }
        self.calls.insert(node, now);
        true
    }

    pub fn end(&mut self, node: NodeId) {
        self.calls.remove(&node);
    }

    /// Where to note the services of replicas that become ready during a wave. Each batch of
    /// answers would otherwise have nearly every service of the change planned again.
    pub fn postponed(&mut self) -> Option<&mut BTreeSet<ServiceName>> {
        self.wave.as_mut().map(|wave| &mut wave.postponed)
    }

    pub fn is_in_wave(&self) -> bool {
        self.wave.is_some()
    }

    pub fn take_due(&mut self, now: Moment) -> BTreeSet<ServiceName> {
        let is_over = self.calls.is_empty() && !self.has_backlog;
        let ended = self.wave.take_if(|wave| is_over || wave.ends_by <= now);
        ended.map(|wave| wave.postponed).unwrap_or_default()
    }

    pub fn gathering_time(&self) -> Option<Duration> {
        self.has_backlog.then_some(GATHERING)
    }

    /// When a round is needed even if no call ends.
    pub fn wake_at(&self) -> Option<Moment> {
        let ends_by = self.wave.as_ref()?.ends_by;
        let oldest = self.calls.values().min();
        Some(oldest.map_or(Moment::default(), |began| ends_by.min(*began + PATIENCE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn news_waits_only_during_a_wave_and_not_for_long() {
        let (mut pacing, start) = (Pacing::default(), Moment::default());
        let web = BTreeSet::from(["web".parse().unwrap()]);
        let nodes = || (0..=MOST_AT_ONCE as u64).map(NodeId::from_bits);
        for end in [start + LONGEST_POSTPONEMENT, start] {
            assert_eq!(pacing.postponed(), None);
            assert!(!nodes().all(|node| pacing.admits(node, start)));
            assert_eq!(pacing.gathering_time(), Some(GATHERING));
            pacing.postponed().unwrap().clone_from(&web);
            assert_eq!(pacing.wake_at(), Some(start + PATIENCE));
            assert_eq!(pacing.take_due(start), [].into());
            if end == start {
                for node in nodes() {
                    pacing.end(node);
                }
                pacing.begin_round(start);
                assert_eq!(pacing.gathering_time(), None);
            }
            assert!(pacing.is_in_wave());
            assert_eq!(pacing.take_due(end), web);
            assert!(!pacing.is_in_wave());
        }
    }
}
