//! The `aws` provider: one EC2 Auto Scaling group for each Tidewall group.

mod autoscaling;
mod calls;
mod credentials;
mod ec2;
mod environment;
mod failure;
mod http;
mod launch;
mod query;
mod refresh;
mod target;
mod terminations;
mod xml;

use anyhow::ensure;
pub use environment::AwsEnvironment;
use futures_util::future::BoxFuture;
use query::AwsClient;
use refresh::LastSeen;
use shared::base::ids::GroupName;
use shared::base::text::quoted;
use shared::wire::provider::{Call, InstanceId, Inventory};
pub use target::AwsTarget;
use terminations::Terminations;
use tokio::sync::Mutex;

use crate::provider::Provider;

pub struct Aws {
    auto_scaling_group: Option<String>,
    /// Calls come one at a time, so nothing waits for this lock.
    session: Mutex<AwsSession>,
}

struct AwsSession {
    client: AwsClient,
    last_seen: LastSeen,
    terminations: Terminations,
}

impl Aws {
    pub fn new(
        target: AwsTarget,
        auto_scaling_group: Option<String>,
        profile: Option<String>,
        environment: AwsEnvironment,
    ) -> anyhow::Result<Self> {
        for (key, name) in [("auto_scaling_group", &auto_scaling_group), ("profile", &profile)] {
            let Some(name) = name else { continue };
            ensure!(
                (1..=255).contains(&name.chars().count()) && !name.contains(char::is_control),
                "`{key}` is {}: use 1 to 255 printable characters",
                quoted(name)
            );
        }
        let session = AwsSession {
            client: AwsClient::new(target, profile, environment)?,
            last_seen: LastSeen::default(),
            terminations: Terminations::default(),
        };
        Ok(Self { auto_scaling_group, session: Mutex::new(session) })
    }

    fn name_of<'a>(&'a self, group: &'a GroupName) -> &'a str {
        self.auto_scaling_group.as_deref().unwrap_or(group.as_str())
    }
}

impl Provider for Aws {
    fn refresh<'a>(
        &'a self,
        group: &'a GroupName,
        known: &'a [InstanceId],
    ) -> BoxFuture<'a, anyhow::Result<Inventory>> {
        Box::pin(async move {
            let AwsSession { client, last_seen, .. } = &mut *self.session.lock().await;
            refresh::inventory(client, last_seen, self.name_of(group), known).await
        })
    }

    fn call<'a>(
        &'a self,
        group: &'a GroupName,
        call: &'a Call,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            let AwsSession { client, terminations, .. } = &mut *self.session.lock().await;
            calls::carry_out(client, terminations, self.name_of(group), call).await
        })
    }
}
