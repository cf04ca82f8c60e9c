//! What the coordinator asks of every kind of provider.

use futures_util::future::BoxFuture;
use shared::base::ids::GroupName;
use shared::wire::provider::{Call, InstanceId, Inventory};

/// The caller makes one call at a time, and drops one that takes too long.
pub trait Provider: Send + Sync {
    /// Lists the group's instances, and those of `known` that still exist though they are detached.
    fn refresh<'a>(
        &'a self,
        group: &'a GroupName,
        known: &'a [InstanceId],
    ) -> BoxFuture<'a, anyhow::Result<Inventory>>;

    fn call<'a>(
        &'a self,
        group: &'a GroupName,
        call: &'a Call,
    ) -> BoxFuture<'a, anyhow::Result<()>>;
}
