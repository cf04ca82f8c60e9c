//! Runs requests to one group's provider, each part of them within a time limit.

use std::sync::Arc;

use engine::{ProviderAnswer, ProviderRequest};
use providers::Provider;
use shared::base::ids::GroupName;
use shared::base::text::printable;
use shared::base::units::Period;

#[derive(Clone)]
pub struct GroupProvider {
    pub group: GroupName,
    pub kind: &'static str,
    provider: Arc<dyn Provider>,
    timeout: Period,
}

impl GroupProvider {
    pub fn open(
        group: &GroupName,
        settings: &providers::Settings,
        timeout: Period,
    ) -> anyhow::Result<Self> {
        let provider = providers::open(settings)
            .map_err(|error| error.context(format!("bad settings in [groups.{group}]")))?;
        Ok(Self { group: group.clone(), kind: settings.kind(), provider: provider.into(), timeout })
    }

    pub async fn run(&self, ProviderRequest { call, known }: ProviderRequest) -> ProviderAnswer {
        let mut outcome = Ok(());
        if let Some(call) = call {
            outcome = self.in_time(self.provider.call(&self.group, &call)).await;
            match &outcome {
                Ok(()) => tracing::info!(group = %self.group, "the provider was asked to {call}"),
                Err(why) => {
                    tracing::warn!(group = %self.group, "the provider could not {call}: {why}")
                }
            }
        }
        ProviderAnswer {
            call: outcome,
            inventory: self.in_time(self.provider.refresh(&self.group, &known)).await,
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> Result<T, String> {
        match tokio::time::timeout(self.timeout.duration(), work).await {
            Ok(outcome) => {
                outcome.map_err(|error| printable(&format!("{error:#}").replace('\n', " ")))
            }
            Err(_) => Err(format!("no answer within {}", self.timeout)),
        }
    }
}
