//! Which provider a group has: one `[groups.NAME]` table of the coordinator's settings file.

use std::path::PathBuf;

use serde::Deserialize;

use crate::aws::{Aws, AwsEnvironment, AwsTarget};
use crate::command::CommandProvider;
use crate::local::Local;
use crate::provider::Provider;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(tag = "provider", rename_all = "snake_case", deny_unknown_fields)]
pub enum Settings {
    Command {
        /// The program, then its arguments.
        command: Vec<String>,
    },
    Aws {
        region: String,
        /// The Tidewall group's name, if it is not given.
        auto_scaling_group: Option<String>,
        /// Stands in for both Auto Scaling's and EC2's.
        endpoint: Option<String>,
        profile: Option<String>,
    },
    Local {
        dir: PathBuf,
    },
}

impl Settings {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Command { .. } => "command",
            Self::Aws { .. } => "aws",
            Self::Local { .. } => "local",
        }
    }
}

/// Checks the settings. It runs nothing, and makes no network call.
pub fn open(settings: &Settings) -> anyhow::Result<Box<dyn Provider>> {
    open_in(settings, AwsEnvironment::of_process())
}

/// As [`open`], but the `aws` provider reads `environment` instead of the process's variables.
pub fn open_in(
    settings: &Settings,
    environment: AwsEnvironment,
) -> anyhow::Result<Box<dyn Provider>> {
    Ok(match settings {
        Settings::Command { command } => Box::new(CommandProvider::new(command)?),
        Settings::Aws { region, auto_scaling_group, endpoint, profile } => {
            let target = AwsTarget::new(region, endpoint.as_deref())?;
            Box::new(Aws::new(target, auto_scaling_group.clone(), profile.clone(), environment)?)
        }
        Settings::Local { dir } => Box::new(Local::new(dir)?),
    })
}
