//! What a proxy would do between two fleet files. `tidewall diff` and the playground both show this.

use std::sync::Arc;

use serde_json::{Value, json};
use shared::base::text::Invalid;
use shared::fleet_file::FleetFile;
use shared::haproxy::op::{Capabilities, HaproxyVersion};
use shared::haproxy::render::Render;
use shared::invalid;

use crate::proxy::diff::{Decision, diff};

pub struct OfflineDiff {
    pub version: HaproxyVersion,
    pub before: Option<Arc<Render>>,
    pub after: Arc<Render>,
    pub decision: Decision,
}

impl OfflineDiff {
    pub fn between(
        old: &FleetFile,
        new: &FleetFile,
        version: HaproxyVersion,
    ) -> Result<Self, Invalid> {
        let oldest = HaproxyVersion::OLDEST_SUPPORTED;
        if version < oldest {
            return Err(invalid!("Tidewall needs HAProxy {oldest} or later, not {version}"));
        }
        let (baseline, after) = crate::proposal::offline(old, new, Capabilities::of(version));
        let decision = diff(&after, &baseline);
        Ok(Self { version, before: baseline.applied, after, decision })
    }

    /// As `tidewall diff --json` prints it.
    pub fn document(&self) -> Value {
        let mut document = json!(self.decision.reload_decision);
        document["haproxy_version"] = json!(self.version.to_string());
        document["mode"] = json!(self.decision.mode());
        document["chunk_count"] = json!(self.decision.chunk_count());
        document["ops"] = json!(self.decision.ops);
        document
    }
}
