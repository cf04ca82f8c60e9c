//! A backup: a tar stream that is written and read in one pass, whatever its size.
//!
//! | Entry | Holds |
//! |---|---|
//! | `manifest.json` | The format, first of all |
//! | `keys/NAME` | The CA, the first administrator's certificate, and every key file |
//! | `records/N.jsonl` | The store's records, one on each line, as of one commit |
//! | `artifacts/DIGEST` | Those that a kept revision uses |
//! | `checksum` | The digest of the names and digests of all the others, last of all |

mod read;
mod rekey;
mod restore;
mod write;

pub use read::{BackedUpCredential, Summary, check};
pub use rekey::RestoredKeys;
pub use restore::{Options, Restored, Tokens, ensure_not_interrupted, holds_a_fleet, restore};
use serde::{Deserialize, Serialize};
use shared::base::digest::{Digest, Hasher};
use shared::base::units::Timestamp;
pub(crate) use write::Contents;

const FORMAT: u32 = 1;
/// A tar file begins with the name of its first entry.
pub const MANIFEST: &str = "manifest.json";
const CHECKSUM: &str = "checksum";

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    store_format: u32,
    tidewall_version: String,
    created_at: Timestamp,
}

#[derive(Default)]
struct Checksum(Hasher);

impl Checksum {
    fn add(&mut self, name: &str, content: Digest) {
        self.0.update(format!("{name} {content}\n"));
    }

    fn finish(self) -> String {
        self.0.finish().to_string()
    }
}
