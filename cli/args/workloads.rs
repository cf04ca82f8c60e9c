//! The commands for secrets, releases and jobs.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use shared::base::ids::{ProjectName, ReplicaId, ServiceName};
use shared::base::units::Period;
use shared::spec::secret::SecretName;

use super::ChangeFlags;

#[derive(Subcommand)]
pub enum WorkloadCommand {
    /// Let a service's canary take over, and follow the rest of its roll-out
    Promote {
        service: ServiceName,
        /// Print the operation's id instead of following it
        #[arg(long)]
        no_wait: bool,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// List a service's revisions, with what each changed
    History { service: ServiceName },
    /// Return a service to an earlier definition
    Rollback {
        service: ServiceName,
        /// [default: the last one that differs and did not fail]
        #[arg(long, value_name = "REVISION")]
        to: Option<u64>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Set, list or delete secrets
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Run a job now, or a command with a service's program and environment
    Run(RunFlags),
    /// List jobs and their runs, or stop a run
    #[command(subcommand)]
    Job(JobCommand),
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Set a secret from standard input or a file, and roll the services that have it
    Set {
        name: SecretName,
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// Let this project's deploy tokens give it to their services
        #[arg(long)]
        project: Option<ProjectName>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Return a secret to its value before, and roll the services that have it
    Rollback {
        name: SecretName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List secrets, without their values
    Ls,
    /// Delete a secret that nothing uses
    Rm {
        name: SecretName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

#[derive(Args)]
pub struct RunFlags {
    #[arg(value_name = "JOB_OR_SERVICE")]
    pub service: ServiceName,
    /// In place of its own
    #[arg(last = true)]
    pub command: Vec<String>,
    /// The slot whose volumes it gets, if the service has several
    #[arg(long, value_name = "N")]
    pub slot: Option<u32>,
    /// It is stopped after this long [default: the job's own, or 1h]
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<Period>,
    /// Print the run's id instead of following it
    #[arg(long)]
    pub no_wait: bool,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// List jobs, each with its last and its next run
    Ls,
    /// List the runs that are kept
    Runs {
        #[arg(value_name = "JOB_OR_SERVICE")]
        service: Option<ServiceName>,
    },
    /// Stop a run
    Stop {
        id: ReplicaId,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}
