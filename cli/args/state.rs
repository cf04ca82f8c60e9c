//! The commands about the coordinator's state.

use std::path::PathBuf;

use clap::Args;
use shared::api::recovery::Resolution;

#[derive(Args)]
pub struct PassphraseFlags {
    /// Read the passphrase from this file [default: the variable TIDEWALL_BACKUP_PASSPHRASE]
    #[arg(long, value_name = "FILE")]
    pub passphrase_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct BackupFlags {
    /// It is replaced only once the new backup is whole
    pub file: PathBuf,
    /// Do not encrypt it, though it holds the keys of the whole fleet
    #[arg(long, conflicts_with = "passphrase_file")]
    pub plain: bool,
    #[command(flatten)]
    pub passphrase: PassphraseFlags,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

#[derive(Args)]
pub struct RestoreFlags {
    /// Let the backup's tokens work again, also any that you have revoked since
    #[arg(long)]
    pub keep_tokens: bool,
    pub file: PathBuf,
    /// Only read it through, and say what it holds
    #[arg(long, alias = "dry-run")]
    pub check: bool,
    /// The coordinator's state folder [default: /var/lib/tidewall/coordinator]
    #[arg(long, value_name = "DIR", env = "TIDEWALL_COORDINATOR_STATE_DIR")]
    pub state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub passphrase: PassphraseFlags,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct ResumeFlags {
    /// End a hold by taking what the fleet runs into the store
    #[arg(long, conflicts_with = "enforce")]
    adopt: bool,
    /// End a hold by returning the fleet to what the store has
    #[arg(long)]
    enforce: bool,
    /// Only show how the fleet differs from the store
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
}

impl ResumeFlags {
    pub fn resolution(&self) -> Option<Resolution> {
        self.adopt.then_some(Resolution::Adopt).or(self.enforce.then_some(Resolution::Enforce))
    }
}
