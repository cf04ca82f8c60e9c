//! Why a node is to be replaced.

use shared::api::upkeep::Reason;
use shared::base::ids::NodeName;
use shared::base::units::{Period, Timestamp};
use shared::spec::group::Recycle;

pub struct Age<'a> {
    pub name: &'a NodeName,
    /// When it was launched or, if that is not known, when it joined.
    pub born: Timestamp,
}

impl Age<'_> {
    /// The jitter follows from the name, by FNV-1a, so that a restart does not draw it again.
    fn limit(&self, rule: &Recycle) -> Option<Timestamp> {
        let hash =
            self.name.as_str().bytes().fold(0x811c_9dc5_u32, |hash, byte| {
                (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
            });
        let jitter = Period::milliseconds(rule.jitter.as_millis() * u64::from(hash % 100) / 100);
        Some(self.born + rule.older_than? + jitter)
    }
}

pub fn reason(
    rule: &Recycle,
    is_requested: bool,
    is_outdated: bool,
    age: &Age,
    now: Timestamp,
) -> Option<Reason> {
    let reasons = [
        (is_requested, Reason::Requested),
        (is_outdated && rule.outdated, Reason::Outdated),
        (age.limit(rule).is_some_and(|limit| now > limit), Reason::TooOld),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}
