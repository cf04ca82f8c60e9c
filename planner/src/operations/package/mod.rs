//! `tidewall upgrade`, which takes every host to a new package.
//!
//! all prepare → in turn, each installs, returns and is kept → all give up their way back
//!
//! Each host's installer does the work, and puts the old package back by itself unless it is told to
//! keep the new one. After a failure, the hosts that were kept are put back in the opposite order.

mod calls;
mod host;
mod plan;
mod steps;

pub use calls::{Callee, InstallerCall, installer_calls};
pub(super) use plan::{propose, upgrade_in_the_way};
pub(super) use steps::PackageUpgrade;
pub(crate) use steps::progress;
