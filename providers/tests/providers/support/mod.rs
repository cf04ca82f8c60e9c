pub mod answers;
pub mod fake;
pub mod moto;

use std::path::{Path, PathBuf};
use std::time::Duration;

use shared::base::ids::GroupName;
use shared::wire::provider::{Call, InstanceId, InstanceState, Inventory};
use tidewall_providers::{Provider, Settings, open, open_in};

pub const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "AKIDENVIRONMENT"), ("AWS_SECRET_ACCESS_KEY", "environment-secret")];

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// A provider, and the group "web" that it is asked about.
pub struct Web {
    provider: Box<dyn Provider>,
    name: GroupName,
}

impl Web {
    pub fn new(provider: Box<dyn Provider>) -> Self {
        Self { provider, name: "web".parse().unwrap() }
    }

    pub fn command(words: &[&str]) -> Self {
        let command = words.iter().map(|word| word.to_string()).collect();
        Self::new(open(&Settings::Command { command }).unwrap())
    }

    pub fn aws(endpoint: &str) -> Self {
        Self::aws_with(endpoint, None, &KEYS)
    }

    /// Instance metadata is off unless `variables` say otherwise, and even then it is on loopback.
    pub fn aws_with(endpoint: &str, profile: Option<&str>, variables: &[(&str, &str)]) -> Self {
        let settings = Settings::Aws {
            region: "eu-west-1".into(),
            auto_scaling_group: None,
            endpoint: Some(endpoint.into()),
            profile: profile.map(Into::into),
        };
        let confined = [
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint),
        ];
        Self::new(open_in(&settings, confined.iter().chain(variables).copied().collect()).unwrap())
    }

    pub async fn try_refresh(&self, known: &[&str]) -> Result<Inventory, String> {
        let known: Vec<_> = known.iter().map(|text| id(text)).collect();
        self.provider.refresh(&self.name, &known).await.map_err(|error| format!("{error:#}"))
    }

    pub async fn refresh(&self, known: &[&str]) -> Inventory {
        self.try_refresh(known).await.unwrap()
    }

    pub async fn call(&self, call: Call) -> Result<(), String> {
        self.provider.call(&self.name, &call).await.map_err(|error| format!("{error:#}"))
    }

    pub async fn twice(&self, call: Call) {
        self.call(call.clone()).await.unwrap();
        self.call(call).await.unwrap();
    }
}

pub fn id(text: &str) -> InstanceId {
    text.parse().unwrap()
}

pub fn resize(desired: u32) -> Call {
    Call::Resize { desired }
}

pub fn detach(instance: &str) -> Call {
    Call::Detach { instance: id(instance) }
}

pub fn attach(instance: &str) -> Call {
    Call::Attach { instance: id(instance) }
}

pub fn pre_drain(instance: &str) -> Call {
    Call::PreDrain { instance: id(instance) }
}

pub fn terminate(instance: &str, shrink: bool) -> Call {
    Call::Terminate { instance: id(instance), shrink }
}

pub fn ids_in(inventory: &Inventory, state: InstanceState) -> Vec<&str> {
    let matching = inventory.instances.iter().filter(|instance| instance.state == state);
    matching.map(|instance| instance.id.as_str()).collect()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, part: &str) -> String {
    let message = result.unwrap_err();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
    message
}

pub async fn wait_for<T>(mut condition: impl FnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match condition() {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.expect("the condition never held")
}

/// Moves the runtime's clock on. It runs in between, or requests would time out at once.
pub async fn skip_seconds(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}
