//! What coordinators ask of each other, on a port of its own that is never relayed.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::Epoch;
use shared::base::units::Size;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::credentials::{CaTrust, Revocations};
use shared::wire::package::{InstallerOrder, InstallerReport};

use super::content::{Exists, Json, NoContent, Raw};
use super::declaration::{Audience, Proof, routes};
use crate::pki::key_set::FleetKeys;

const DIGESTS_OF_ALL_ARTIFACTS: Size = Size(64 << 20);
const TWO_KEY_SETS: Size = Size(1 << 20);

#[derive(Clone, Copy)]
pub enum Who {
    Coordinator,
}

impl Audience for Who {
    const OF_UNKNOWN_ROUTES: Self = Self::Coordinator;

    fn description(self) -> &'static str {
        "another coordinator"
    }

    fn proofs(self) -> &'static [Proof] {
        &[Proof::Certificate]
    }
}

routes! {
    "Tidewall coordinator, to its peers" for Who;

    /// Says whether it has an artifact
    HasBlob: Coordinator, HEAD "/v1/blobs/{digest}", path(Digest) => Exists;

    /// An artifact
    GetBlob: Coordinator, GET "/v1/blobs/{digest}", path(Digest) => Raw;

    /// Stores an artifact
    PutBlob: Coordinator, PUT "/v1/blobs/{digest}", path(Digest), body(Raw)
        => NoContent, body_up_to(MAX_ARTIFACT_SIZE);

    /// Gives the host's installer an order, and says how far it has come
    InstructInstaller: Coordinator, POST "/v1/installer", body(Json<InstallerOrder>)
        => Json<InstallerReport>;

    /// Answers with the artifacts in use that it lacks
    UpdateStandby: Coordinator, POST "/v1/briefing", body(Json<StandbyUpdate>)
        => Json<Vec<Digest>>, body_up_to(DIGESTS_OF_ALL_ARTIFACTS);

    /// Takes the leader's keys, and answers with the CAs that it then goes by
    PutKeys: Coordinator, PUT "/v1/keys", body(Json<KeyUpdate>)
        => Json<CaTrust>, body_up_to(TWO_KEY_SETS);
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct KeyUpdate {
    pub keys: FleetKeys,
    /// With `sequence`, it tells a late update from the latest.
    pub epoch: Epoch,
    pub sequence: u64,
    pub revocations: Revocations,
}

/// What a standby needs to know of the fleet, since it does not read the store.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StandbyUpdate {
    pub revocations: Revocations,
    /// Those in use. A leader that is on hold does not know them.
    pub artifacts: Option<BTreeSet<Digest>>,
}
